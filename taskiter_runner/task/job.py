"""`Job`: what one task instance has to do in one try."""

from __future__ import annotations

from dataclasses import dataclass

from taskiter_runner.items.parent import Parent
from taskiter_runner.task.spread.share import Share


@dataclass(frozen=True)
class Job(Parent):
    share: Share | None = None
    """Set if this task instance runs only a share of the items."""
    steps: tuple[Parent, ...] = ()
    """If it is a group: each step as if it were a task of its own."""
