"""The stored form of a result: a handle or an account, and the pages that it names. docs/formats.md describes them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec

from taskiter_runner.core.outcome import State
from taskiter_runner.storage.basis import Basis
from taskiter_runner.storage.keys import HANDLE_MARK

VERSION = 3
READABLE_VERSIONS = (1, 2, 3)

FINISHED_STATES = ("success", "skipped")

HANDLE_FIELDS = (HANDLE_MARK, "dag_id", "run_id", "task_id", "items", "try_number", "map_index")
ACCOUNT_FIELDS = ("version", "state", "try_number", "map_index", "ti_id", "start", "stop")
PAGE_FIELDS = ("version", "name")
"""The fields that stay readable when the rest is packed."""


class ResultUnavailable(RuntimeError):
    """A result can't be read whole. It is no IndexError or KeyError, which Airflow's wrappers would swallow."""


class Page(msgspec.Struct):
    version: int
    name: str
    """The XCom key that it was written for, which holds a token of the producer's try."""
    runs: list[tuple[int, int]]
    """The indexes of its values, as runs of (first index, count)."""
    values: str
    """One value a line."""

    def indexes(self) -> Iterator[int]:
        return chain.from_iterable(range(first, first + count) for first, count in self.runs)


class Part(msgspec.Struct, omit_defaults=True):
    """Consecutive pages that one task instance wrote."""

    task_id: str
    name: str
    """Page ``n`` is the XCom ``{name}.{n}``, unless the pages are inline."""
    counts: list[int]
    """How many values each page holds."""
    inline: list[Page] = []
    firsts: list[int] = []
    """Each page's first index. From version 3."""


class Handle(msgspec.Struct, omit_defaults=True):
    version: int = msgspec.field(name=HANDLE_MARK)
    dag_id: str
    run_id: str
    task_id: str
    items: int
    """How many items the task had. With fewer values than that, the result has gaps."""
    parts: list[Part]
    failures: list[Part] = []
    """If there are no `notes`: the tolerated failures, each as ``[label, error]``."""
    notes: dict[State, list[Part]] | None = None
    """For every finished item: its fingerprint, a space, its note, and if it has asset events, a tab and those."""
    inputs: dict[State, list[Part]] = {}
    has_names: bool = False
    """Whether a note may have a key or a label."""
    try_number: int | None = None
    map_index: int | None = None
    """Those of the task instance that has pushed it."""


class Account(msgspec.Struct, kw_only=True):
    """What one task instance says of its items, while it runs and however it ends."""

    version: int
    state: str
    try_number: int
    ti_id: str
    start: int
    stop: int
    """Its own indexes, which for a share are not all."""
    is_total_known: bool
    result: Handle
    pushed: dict[str, list[Part]]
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

    @property
    def since(self) -> int:
        """The try from which on the task has only been retried, or has rerun chosen items."""
        return max(self.basis.since, self.basis.renewed) if self.basis else self.try_number

    @property
    def is_finished(self) -> bool:
        """If so, its pages hold all that its checkpoint did."""
        return self.state in FINISHED_STATES


def to_stored(struct: Page | Handle | Account) -> Any:
    """Return a struct as nothing but JSON's own types, which any XCom backend can keep."""
    return msgspec.json.decode(msgspec.json.encode(struct))


def read_account(first: Any, whole: Callable[[Any], Any]) -> Account:
    """:param whole: Adds the further pieces to the first."""
    version = first.get("version") if isinstance(first, dict) else None
    if type(version) is int and version > VERSION:
        raise ResultUnavailable(f"the items' records have format version {version}; upgrade airflow-taskiter here")
    try:
        return msgspec.convert(whole(first), Account)
    except (LookupError, ValueError) as error:
        raise ResultUnavailable(f"the items' records are damaged or can't be read: {error}") from error


def joined(accounts: Sequence[Account]) -> Handle:
    """Return one handle for the accounts of a spread task's shares. An absent share's items are unfinished."""
    whole = msgspec.structs.replace(accounts[0].result, parts=[], notes={}, inputs={})
    stop = 0
    for account in accounts:
        if stop == whole.items:  # Removed instances may have left more.
            break
        if account.result.items != whole.items or account.start < stop:
            raise ResultUnavailable(
                f"the shares of {whole.task_id} ran over different inputs; clear them with downstream tasks"
            )
        stop = account.stop
        add_pages(whole, account.result)
    return whole


def add_pages(whole: Handle, later: Handle) -> None:
    whole.parts += later.parts
    whole.has_names |= later.has_names
    for columns, more in ((whole.notes, later.notes), (whole.inputs, later.inputs)):
        for state, parts in (more or {}).items():
            if columns is not None:
                columns[state] = [*columns.get(state, []), *parts]
