"""The inputs that are made of another task's outcomes, and whose items so have keys and labels already."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from taskiter_runner.core.item import Origin
from taskiter_runner.storage.results.iterable import XComIterable

OUTCOMES = (XComIterable,)


def origins_of(outcomes: Any) -> Callable[[int], Origin] | None:
    return None
