"""`OutcomeBlock`: the rows of many items as columns. All that is stored about items is in this form."""

# ruff: noqa: RUF012 - msgspec gives each block empty lists of its own.
from __future__ import annotations

from itertools import compress
from typing import Any, Self

from msgspec.structs import replace

from taskiter_runner.core import fingerprint
from taskiter_runner.core.block import Columnar
from taskiter_runner.core.keys import Key
from taskiter_runner.core.outcome import Fault, State, StepRow

SUCCESS, SKIPPED, FAILED = 1, 2, 3
WITHDRAWN = 4
"""The item is to run again, whatever an earlier row says."""
UNFINISHED = 5
"""The item has no outcome yet. A source has given it, or some of its steps have ended."""
CALLED_BACK = 6
"""The callback that the item's earlier row owes has run."""
UPSTREAM_FAILED = 8
"""Only a step has this state."""

CODES: dict[State, int] = {"success": SUCCESS, "skipped": SKIPPED, "failed": FAILED}
STATES = {code: state for state, code in CODES.items()}

OWES_CALLBACK = 1
OWES_FLUSH = 2
"""A resource that the item used may hold its work until the teardown."""
HAS_PUSHES = 4
VALUE_HAS_SECRET = 8
INPUT_HAS_SECRET = 16
"""The task found one, so that value is not shown to people."""
INPUT_IS_MASKED = 32
STILL_FRESH = 64
"""An earlier run made it, and no Dag run has brought it to its readers since."""
OWES_EVENTS = 128
"""An earlier run made it, and the task has not succeeded since."""
TOOK_DAY, TOOK_TIMES, TOOK_RUN, TOOK_INDEX = 256, 512, 1024, 2048
"""What an item of an incremental task has read from its context: ``ds``, another date, else of the run, its index."""
HAD_FAILED = 4096
"""The item has to run again, and its last outcome was a failure."""


class OutcomeBlock(Columnar):
    """Its fields are the stored columns, in which all text but users' values is masked. Those are `storage.codec`'s."""

    states: list[int] = []
    fingerprints: list[int | None] = []
    """
    64 bits over the item and its rendered templates, of which 0 matches nothing. None where it follows from the
    preview, which saves half of what a small row takes. See `all_fingerprints`.
    """
    of_arguments: list[int | None] = []
    """None where the item's own arguments are all that its fingerprint covers."""
    steps: list[tuple[StepRow, ...] | None] = []
    """In a group. With an outcome these are all of them; otherwise they add to those of the item's row before."""
    keys: list[Key | None] = []
    """A string from ``ItemPolicy.key``, or the index that the item has in an upstream result."""
    labels: list[str | None] = []
    previews: list[str | None] = []
    """The start of the item's input."""
    run_ids: list[str | None] = []
    """The Dag run whose try made the outcome, if that is not the one that stores it."""
    tries: list[int | None] = []
    attempts: list[int | None] = []
    microseconds: list[int | None] = []
    faults: list[Fault | None] = []
    """The only form in which a failure is kept for a later try or reader."""
    reasons: list[str | None] = []
    """Why an item was skipped, if it has said."""
    flags: list[int | None] = []
    ran_at: list[int | None] = []
    """The index that an item had in that try, if it has moved since. The try's log knows it by that."""
    calls: list[tuple[int, int] | None] = []
    """If its batch's call pushed XComs or has callbacks: the index of the item that holds those, and its size."""
    assets: list[str | None] = []
    values: list[str | None] = []
    inputs: list[str | None] = []
    """The item's own arguments as one object, with secrets masked."""
    pushes: list[dict[str, str] | None] = []
    """Its other XComs, by key."""

    def all_fingerprints(self) -> list[int]:
        stored: list[Any] = self.filled(self.fingerprints)
        if None not in stored:
            return stored
        found = fingerprint.of_previews(text for own, text in zip(stored, self.previews, strict=True) if own is None)
        if len(found) == len(stored):
            return found
        following = iter(found).__next__
        return [following() if own is None else own for own in stored]

    def are_fresh(self) -> list[bool]:
        """Say of each row whether it was made since the last Dag run that succeeded."""
        columns = zip(self.filled(self.run_ids), self.filled(self.flags), strict=True)
        return [not run_id or bool((flags or 0) & STILL_FRESH) for run_id, flags in columns]

    def flag(self, position: int, flag: int) -> None:
        self.put("flags", position, (self.flags[position] or 0 if self.flags else 0) | flag)

    def without_flags(self, flags: int) -> Self:
        return replace(self, flags=[(each and each & ~flags) or None for each in self.flags])

    def moved_to(self, indexes: list[int]) -> Self:
        if indexes == self.indexes:
            return self
        moves = zip(self.filled(self.ran_at), self.indexes, indexes, strict=True)
        return replace(
            self, indexes=indexes, ran_at=[old if at is None and old != new else at for at, old, new in moves]
        )

    def positions_in(self, state: int) -> list[int]:
        return list(compress(range(len(self)), map(state.__eq__, self.states)))
