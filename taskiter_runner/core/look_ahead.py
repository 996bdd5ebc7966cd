"""How many items may be held while they wait for their values' limits, so that those behind them can start."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

MOST_ITEMS = 100_000
MOST_BYTES = 64_000_000

_ONE_IN = 16
_DEPTH = 6
_PARTS = 8


class LookAhead:
    """It goes by the size of some of the items, and of the latest ones most."""

    def __init__(self) -> None:
        self.items = MOST_ITEMS
        self._seen = 0
        self._bytes = 0.0

    def note(self, arguments: dict[str, Any], items: int = 1) -> None:
        self._seen += 1
        if self._seen <= _ONE_IN or not self._seen % _ONE_IN:
            self._bytes += (_size(arguments, _DEPTH) / items - self._bytes) / min(self._seen, _ONE_IN)
            self.items = max(1, min(MOST_ITEMS, int(MOST_BYTES / max(1.0, self._bytes))))


def _size(value: Any, depth: int) -> float:
    """Estimate it from the first few parts of each container."""
    size = 0.0
    with suppress(Exception):
        size = sys.getsizeof(value)
        if not depth or isinstance(value, str | bytes | int | float | type):
            return size
        if isinstance(value, Mapping | list | tuple | set | frozenset):
            parts = list(islice(value.values() if isinstance(value, Mapping) else value, _PARTS))
            return size + sum(_size(part, depth - 1) for part in parts) * len(value) / max(1, len(parts))
        size = max(size, int(getattr(value, "nbytes", 0)), _size(getattr(value, "__dict__", None), min(depth - 1, 2)))
    return size
