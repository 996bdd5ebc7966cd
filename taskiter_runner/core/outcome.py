"""`Outcome`: how one item ended."""

from __future__ import annotations

from typing import Any, Literal

import msgspec

State = Literal["success", "skipped", "failed"]
Flush = Literal["done", "missed", "failed", "emptied"]
"""What has become of the work that resources held: all is flushed, some is not, a teardown has raised, or a
set-up has emptied a file with that of earlier tries."""


class Fault(msgspec.Struct, array_like=True, frozen=True):
    """An item's error in words that are masked and fit to be stored."""

    type: str
    message: str
    where: str = ""
    frames: str = ""
    """Its traceback, up to but without the last line."""

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type

    @property
    def traceback(self) -> str:
        return f"{self.frames}{self}"


class Outcome(msgspec.Struct, gc=False):
    """Like an `Item`, it is hidden from the garbage collector, and nothing in it may refer back to it."""

    task: Any
    """The indexed task of its last attempt."""
    index: int
    state: State
    row: str | None = None
    """What is stored for it. None if it failed or is kept. Its note is added when it is recorded."""
    seconds: float = 0.0
    attempts: int = 1
    error: BaseException | None = None
    """It has no frames' variables any more."""
    kept: bool = False
    """Whether it comes from an earlier try, and did not run."""
    fault: Fault | None = None
    """Set when it is recorded. It is all that is left of the error of a failure that is kept."""
    call: tuple[int, int] | None = None
    """As in its note."""
    is_unflushed: bool = False
    """Whether a resource may hold its work until the teardown."""
    has_failed_sibling: bool = False
    """Whether its `call` has failed for another item, and so a retry runs it again."""

    @property
    def label(self) -> str | None:
        return self.task.label  # type: ignore[no-any-return]
