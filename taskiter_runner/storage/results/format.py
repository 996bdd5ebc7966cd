"""The manifests of a result, a handle and an account, which list segments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec

from taskiter_runner.core.extent import Packed, Selection, bits_of, selected
from taskiter_runner.core.outcome import State
from taskiter_runner.storage.basis import Basis
from taskiter_runner.storage.keys import HANDLE_MARK
from taskiter_runner.storage.legacy import results as legacy

VERSION = 4

FINISHED_STATES = ("success", "skipped")

HANDLE_FIELDS = (HANDLE_MARK, "dag_id", "run_id", "task_id", "items", "try_number", "map_index")
ACCOUNT_FIELDS = ("version", "state", "try_number", "map_index", "ti_id", "start", "stop")
"""The fields that stay readable when the rest is packed."""


class ResultUnavailable(RuntimeError):
    """A result can't be read whole. It is no IndexError or KeyError, which Airflow's wrappers would swallow."""


class Link(msgspec.Struct, omit_defaults=True):
    """Where one part of a segment is stored."""

    task_id: str
    name: str
    """Piece ``n`` is the XCom ``{name}.{n}``. The name has a random token, and is never used again."""
    count: int
    """How many of its rows have something in it."""
    first: int | None
    """The index of its first row."""
    pieces: int = 1
    inline: dict[str, Any] | None = None
    """Its one piece, if that is small enough to stand here."""
    legacy: str | None = None
    share: int | None = None
    """Set where the links of shares are joined whose indexes lie in between each other's."""
    loop_pass: int = 0
    """Set where those of a loop's passes are."""

    def xcom_keys(self) -> list[str]:
        if self.inline:
            return []
        return [self.name] if self.legacy else [f"{self.name}.{number}" for number in range(self.pieces)]


class Handle(msgspec.Struct, omit_defaults=True):
    """In each list, the links of one ``share`` are in index order, and their segments don't overlap."""

    version: int = msgspec.field(name=HANDLE_MARK)
    dag_id: str
    run_id: str
    task_id: str
    items: int
    """How many items the task had. With fewer values than that, the result has gaps."""
    values: list[Link] = []
    records: dict[State, list[Link]] = {}
    inputs: dict[State, list[Link]] = {}
    rest: Literal["unfinished", "skipped"] = "unfinished"
    """The state of the items that have no record."""
    has_names: bool = False
    """Whether a record may have a key or a label."""
    try_number: int | None = None
    map_index: int | None = None
    """Those of the task instance that has pushed it."""


class Conditions(msgspec.Struct):
    """What must be the same in a later Dag run for an incremental task's outcomes to count there."""

    key: str
    """A digest of the ``ItemPolicy.key``, which may be an upstream task's."""
    whole: str | None
    """One of the code and of what all items share, less the steps. None if some of that has no fingerprint."""
    steps: dict[str, str | None]
    """The same for each step."""
    context: dict[str, str]
    """By the flag that a row has if its item has read it, a part of the context."""


class Removals(msgspec.Struct, omit_defaults=True):
    """The keys that an incremental task has had and no longer has. Their rows are stored as successes, from index 0."""

    version: int
    try_number: int
    map_index: int
    removed: Handle
    absent: Handle
    """Those that may be missing only because an item has failed, here or upstream. They are not reported."""
    unknown: str | None = None
    """Why there may be others."""


class Account(msgspec.Struct, kw_only=True):
    """What one task instance says of its items, while it runs and however it ends."""

    version: int
    state: str
    try_number: int
    ti_id: str
    start: int
    stop: int
    own: Packed | None = None
    """Its indexes, which for a share are not all; and which among those, if they don't follow each other."""
    is_total_known: bool
    result: Handle
    pushed: dict[str, list[Link]]
    """By XCom key, once every item has finished. A rerun needs these and the two digests of the checkpoint's header."""
    inputs: str
    code: str
    clear_number: int | None = None
    """The Dag run's, when the try began."""
    has_source: bool | None = None
    has_custom_state_store: bool = False
    """The worker's configuration names a ``[state_store] backend`` other than the database."""
    basis: Basis | None = None
    map_index: int | None = None
    loop_pass: int | None = None
    """In a Dag loop, ``loop.index``."""
    error: str | None = None
    """Why the try failed or was stopped, if that is no item's doing."""
    steps: list[str] = []
    """The names of a group's."""
    conditions: Conditions | None = None
    """Set if the task is incremental. Its `pushed` is then there however it has ended."""

    @property
    def indexes(self) -> range | Selection:
        return selected(self.start, self.stop, self.own)

    @property
    def share(self) -> int | None:
        """As in a `Link`."""
        return None if self.own is None else self.map_index

    @property
    def since(self) -> int:
        """The try from which on the task has only been retried, or has rerun chosen items."""
        return max(self.basis.since, self.basis.renewed) if self.basis else self.try_number

    @property
    def is_finished(self) -> bool:
        """If so, its segments hold all that its checkpoint did."""
        return self.state in FINISHED_STATES


def to_stored(struct: msgspec.Struct) -> Any:
    """Return a struct as nothing but JSON's own types, which any XCom backend can keep."""
    return msgspec.json.decode(msgspec.json.encode(struct))


def upgraded_handle(handle: Any) -> Any:
    """Return a whole stored handle in today's format. Raises `LookupError`, `TypeError` or `ValueError`."""
    if type(version := handle[HANDLE_MARK]) is not int or version not in (*legacy.VERSIONS, VERSION):
        raise ValueError(f"its format version is {version!r:.40}")
    return handle if version == VERSION else legacy.upgraded_handle(handle)


def upgraded_account(account: Any) -> Any:
    return legacy.upgraded_account(account) if account["version"] in legacy.VERSIONS else account


def read_account(first: Any, whole: Callable[[Any], Any]) -> Account:
    """:param whole: Adds the further pieces to the first."""
    version = first.get("version") if isinstance(first, dict) else None
    if type(version) is int and version > VERSION:
        raise ResultUnavailable(f"the items' records have format version {version}; upgrade airflow-taskiter here")
    try:
        return msgspec.convert(upgraded_account(whole(first)), Account)
    except (LookupError, TypeError, ValueError) as error:
        raise ResultUnavailable(f"the items' records are damaged or can't be read: {error}") from error


def joined(accounts: Sequence[Account]) -> Handle:
    """Return one handle for the accounts of a spread task's shares. An absent share's items are unfinished."""
    whole = msgspec.structs.replace(accounts[0].result, values=[], records={}, inputs={})
    covered = 0
    for account in accounts:
        if covered.bit_count() == whole.items:  # Removed instances may have left more.
            break
        if account.result.items != whole.items or covered & (own := bits_of(account.start, account.stop, account.own)):
            raise ResultUnavailable(
                f"the shares of {whole.task_id} ran over different inputs; clear them with downstream tasks"
            )
        covered |= own
        add_links(whole, account.result, share=account.share)
    return whole


def marked(links: list[Link], **marks: int | None) -> list[Link]:
    """Return them with their ``share`` or their ``loop_pass``."""
    return [msgspec.structs.replace(link, **marks) for link in links]


def add_links(whole: Handle, later: Handle, **marks: int | None) -> None:
    whole.values = [*whole.values, *marked(later.values, **marks)]
    whole.has_names |= later.has_names
    whole.rest = "skipped" if later.rest == "skipped" else whole.rest
    for by_state, more in ((whole.records, later.records), (whole.inputs, later.inputs)):
        for state, links in more.items():
            by_state[state] = [*by_state.get(state, []), *marked(links, **marks)]
