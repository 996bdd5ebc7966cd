"""`Outcome`: how one call ended."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec

from taskiter_runner.core.block import Slice

T = TypeVar("T")

State = Literal["success", "skipped", "failed"]
Flush = Literal["done", "missed", "failed", "emptied"]
"""What has become of the work that resources held: all is flushed, some is not, a teardown has raised, or a
set-up has emptied a file with that of earlier tries."""


class Fault(msgspec.Struct, array_like=True, frozen=True, omit_defaults=True):
    """An item's error in words that are masked and fit to be stored."""

    type: str
    message: str
    where: str = ""
    frames: str = ""
    """Its traceback, up to but without the last line."""
    step: str | None = None
    """In a group, the one that failed."""
    long_message: str | None = None
    """Of a message that is cut, up to 5,000 characters from its two ends, for searching and for the item's page."""

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type

    @property
    def traceback(self) -> str:
        return f"{self.frames}{self}"


class StepRow(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """How one step of a group has ended for one item."""

    name: str
    state: int
    try_number: int
    after: int
    """The sum of its parents' stamps when it started."""
    attempts: int = 0
    """0 if a trigger rule or a branch has kept it from running."""
    microseconds: int = 0
    owes_flush: bool = False
    error: str | None = None
    """Or why it has skipped, or which of its calls it has tolerated."""
    assets: str | None = None
    digest: int = 0
    """The fingerprint of a value in memory, if several steps come after it."""
    has_context: bool = False
    """If so, it may have used its item's index."""
    took: int = 0
    """In an incremental group, the flags for what it has read from that context."""

    @property
    def stamp(self) -> int:
        """It grows whenever this step runs again, or one before it that it has not run after."""
        return self.try_number if self.attempts else self.after


class Outcome(msgspec.Struct, gc=False):
    """How a call has ended for the items of its slice. Like that, it is hidden from the garbage collector."""

    task: Any
    """The indexed task of the call, for as long as a callback or a label needs it."""
    slice: Slice
    values: list[str | None]
    """For each item, its encoded result if it has one to store."""
    errors: dict[int, BaseException] | None = None
    """By offset in the slice, for the items that failed. Their frames have no variables any more."""
    skips: dict[int, str] | None = None
    """By offset, why each item that was skipped says that it was."""
    pushed: dict[str, str] | None = None
    """What the call has pushed. It is stored with its `holder`."""
    outputs: dict[int, dict[str, str]] | None = None
    """By offset, the XComs that ``multiple_outputs`` gives an item of a batch."""
    assets: str | None = None
    microseconds: int = 0
    attempts: int = 1
    has_followup: bool = False
    """Whether a callback or a ``retry_policy`` is yet to see the call."""
    followed: Any = None
    """The indexed task that the callback sees, if that is not `task`."""
    is_unflushed: bool = False
    """Whether a resource may hold its work until the teardown."""
    has_raised: bool = False
    """Whether its errors are the call's own, and not among what that has returned."""
    has_particulars: bool = True
    """False if it is known to have nothing but values and times."""
    held: list[Any] | None = None
    """Of a step that hands its values on in memory: those, for each item."""
    steps: Sequence[StepRow] | None = None
    """Of an item of a group, whose `pushed` has what all its steps have stored."""
    failed_step: str | None = None

    @property
    def state(self) -> State:
        """The call's, which its callbacks go by."""
        return "failed" if self.errors else "skipped" if len(self.skips or ()) == len(self.values) else "success"

    @property
    def holder(self) -> int | None:
        """The offset of its first success, or else of its first skip."""
        ended = {*(skips := self.skips or ()), *(self.errors or ())}
        return next((at for at in range(len(self.values)) if at not in ended), min(skips, default=None))

    def part(self, offsets: Sequence[int]) -> Outcome:
        """Return the outcome of some of its items, in their order."""

        def of_those(by_offset: dict[int, T] | None) -> dict[int, T]:
            return {new: by_offset[old] for new, old in enumerate(offsets) if by_offset and old in by_offset}

        return msgspec.structs.replace(
            self,
            slice=self.slice.part(offsets),
            values=[self.values[at] for at in offsets],
            errors=of_those(self.errors),
            held=self.held and [self.held[at] for at in offsets],
            skips=of_those(self.skips),
            outputs=of_those(self.outputs),
        )


class StepCounts(msgspec.Struct, omit_defaults=True):
    """How the items of one try have fared at one step of a group."""

    name: str
    parents: tuple[int, ...]
    """The positions of the steps that it follows."""
    width: int
    batch_size: int | None = None
    success: int = 0
    kept: int = 0
    skipped: int = 0
    failed: int = 0
    waiting: int = 0
    """The items that are at it now, running or not."""
    calls: int = 0
    seconds: float = 0.0
    """Those of all its calls."""
    least_seconds: float = 0.0
    """How long those take at its width and its rate limit. The step with the most is the bottleneck."""


class FailedItem(NamedTuple):
    """What the log, the report and the task's own error say of an item that failed."""

    index: int  # type: ignore[assignment]
    label: str | None
    fault: Fault
    seconds: float
    attempts: int
    error: BaseException | None
    """None if it failed in an earlier try, and a rerun of other items leaves it as it is."""
