"""`Wait`: what keeps some calls from starting, as the report says it."""

from __future__ import annotations

from typing import Literal

import msgspec

MAX_WAITS = 20

Reason = Literal["limit", "retry_after", "width", "paused", "stopped"]


class Wait(msgspec.Struct, omit_defaults=True):
    reason: Reason
    """A rate limit, a server's Retry-After, a value's own width, a template that gives 0, or ``stop_after``."""
    step: str | None = None
    """In a group. None for the group itself."""
    limit: str | None = None
    """The rate as it is written or rendered; for a pause, the option that is 0."""
    value: str | None = None
    """That of ``per``, masked. None if it is about all items."""
    items: int = 0
    """How many of those that have been read wait for it, or were left unfinished by it."""
    seconds: float | None = None
    """How much longer a Retry-After lasts."""
