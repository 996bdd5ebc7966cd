"""`Outcome`: how one item ended."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

State = Literal["success", "skipped", "failed"]


@dataclass(slots=True)
class Outcome:
    task: Any
    """The indexed task of its last attempt."""
    index: int
    state: State
    row: str | None = None
    """What is stored for it. None if it failed or is kept."""
    seconds: float = 0.0
    attempts: int = 1
    error: BaseException | None = None
    """It has no frames' variables any more."""
    kept: bool = False
    """Whether it comes from an earlier try, and did not run."""

    @property
    def label(self) -> str | None:
        return self.task.label  # type: ignore[no-any-return]
