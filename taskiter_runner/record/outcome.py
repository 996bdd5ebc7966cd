"""`Outcome`: how one item ended."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from taskiter_runner.indexed.task import IndexedTask


@dataclass(slots=True)
class Outcome:
    task: IndexedTask
    index: int
    state: Literal["success", "skipped", "failed"]
    row: str | None = None
    """What is stored for it. None if it failed or is kept."""
    seconds: float = 0.0
    error: BaseException | None = None
    kept: bool = False
    """Whether it comes from an earlier try, and did not run."""

    @property
    def attempts(self) -> int:
        return self.task.attempt

    @property
    def label(self) -> str | None:
        return self.task.label
