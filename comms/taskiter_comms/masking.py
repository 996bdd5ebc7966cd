"""Keeps secrets masked when several threads, of a task or of its supervisor, add them at once."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

_lock = threading.RLock()


def add_in_turn(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    # The masker compiles its patterns and then stores the result, so a slower thread would store an older one.
    with _lock:
        return wrapped(*args, **kwargs)


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
