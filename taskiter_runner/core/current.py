"""What the calling code is part of. Every task imports this, so it imports nothing."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

CURRENT: ContextVar[Any] = ContextVar("taskiter_current", default=None)
"""The indexed task that the calling code belongs to, if it belongs to one."""

is_iterating = False
"""Whether this process runs items, or was forked from one that does."""

lookups: Any = None
"""For as long as this process iterates, the `Lookups` that its items share."""
