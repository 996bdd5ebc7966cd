"""The indexed task that the calling code belongs to."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from taskiter_runner.indexed.task import IndexedTask

CURRENT: ContextVar[IndexedTask | None] = ContextVar("taskiter_current", default=None)
