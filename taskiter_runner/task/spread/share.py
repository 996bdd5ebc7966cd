"""One share of a spread task, and the summary that it leaves for the collector. docs/formats.md describes it."""

from __future__ import annotations

from typing import Any

import msgspec
from airflow.sdk.exceptions import AirflowFailException

from taskiter_runner.core.extent import Extent
from taskiter_runner.core.outcome import State
from taskiter_runner.inputs.items import Items
from taskiter_runner.items.parent import Parent
from taskiter_runner.sdk import xcoms
from taskiter_runner.storage import finals
from taskiter_runner.storage.keys import SHARE_KEY
from taskiter_runner.storage.xcom_access import XComOwner, XComWriter
from taskiter_runner.storage.results.format import Handle, Part
from taskiter_runner.task.handles import Results
from taskiter_runner.task.spread import across, identity

VERSION = 3
READABLE_VERSIONS = (1, 2, 3)


class Summary(msgspec.Struct):
    version: int
    number: int
    across: int
    total: int
    """How many items the whole input had."""
    start: int
    stop: int
    identity: identity.Identity
    skipped: int
    failed: int
    parts: dict[str, list[Part]]
    """By XCom key."""
    failures: list[Part]
    assets: dict[str, Any]
    notes: dict[State, list[Part]] | None = None
    inputs: dict[State, list[Part]] = {}
    has_names: bool = False
    try_number: int | None = None
    map_index: int | None = None
    """These five, and ``failures``, are as in a `Handle`."""

    def handle(self, like: Handle) -> Handle:
        own = {name: getattr(self, name) for name in ("failures", "notes", "inputs", "has_names")}
        return msgspec.structs.replace(like, parts=self.parts.get(xcoms.RETURN_KEY, []), **own)


def read_summary(stored: Any, holder: XComOwner) -> Summary:
    """Raises `ValueError`."""
    if not isinstance(stored, dict) or stored.get("version") not in READABLE_VERSIONS:
        raise ValueError("it is missing, or of a format version that this worker's airflow-taskiter does not know")
    try:
        return msgspec.convert(holder.whole(stored), Summary)
    except (LookupError, ValueError) as error:
        raise ValueError(f"it is damaged: {error}") from None


class Share:
    """For one thread, which calls `open` and then `hand_over`."""

    def __init__(self, number: int, across: int) -> None:
        self.number = number
        self.across = across

    def open(self, parent: Parent) -> tuple[Items, Extent]:
        """Return the whole input, and this share's indexes in it."""
        # Before the input is read: if that changes in between, the collector finds this digest out of date.
        self._identity = identity.of(parent)
        items = parent.recipe.inputs.open(parent.context, parent.stop.check)
        if items.total is None:
            raise AirflowFailException(f"{parent.name} can't be spread, as the length of its input is not known")
        if items.total and not self.across:
            raise AirflowFailException(f"{parent.name} can't spread {items.total:,} items across 0 task instances")
        self._total, self._window = items.total, across.window(self.number, self.across, items.total)
        return items, Extent(self._total, self._window)

    def hand_over(self, parent: Parent, results: Results) -> None:
        summary = Summary(
            version=VERSION,
            number=self.number,
            across=self.across,
            total=self._total,
            start=self._window.start,
            stop=self._window.stop,
            identity=self._identity,
            skipped=results.skipped,
            failed=results.failed,
            parts={**results.pushed, xcoms.RETURN_KEY: results.handle.parts},
            failures=[],
            notes=results.handle.notes,
            inputs=results.handle.inputs,
            has_names=results.handle.has_names,
            try_number=parent.ti.try_number,
            map_index=parent.ti.map_index,
            assets=results.assets.to_stored(),
        )
        whole = msgspec.json.decode(msgspec.json.encode(summary))
        stored = XComWriter(parent.ti, parent.stop.check).shrunk(
            whole, keep=("version", "number", "try_number", "map_index")
        )
        parent.stop.check()
        finals.push(parent.ti, SHARE_KEY, stored)
