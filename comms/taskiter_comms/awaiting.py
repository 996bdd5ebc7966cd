"""How blocking code that runs inside a coroutine, on a greenlet, makes its requests without blocking the loop."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

AWAITING: ContextVar[Callable[[Awaitable[Any]], Any] | None] = ContextVar("taskiter_awaiting", default=None)
"""If set, it awaits something on the caller's behalf, and ``send`` hands it an ``asend``."""
