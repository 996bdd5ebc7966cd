"""`KeyTable`: a dict from keys to numbers that takes 18 bytes for each, where Python's would take 150."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

_ROOM = 1.5
_FULL = 0.8


class KeyTable:
    """It holds only the keys' 64-bit hashes. One thread writes, and once that is over any may read."""

    def __init__(self, expected: int = 0) -> None:
        self._count = 0
        self._make(max(64, int(expected * _ROOM)))

    def get(self, key: str) -> int | None:
        at = self._place_of(hash(key) or 1)
        return self._numbers[at] if self._hashes[at] else None

    def swap(self, key: str, number: int, default: int) -> int:
        """Set a key's number, and return the one that it had."""
        at = self._place_of(hashed := hash(key) or 1)
        before = self._numbers[at] if self._hashes[at] else default
        self._count += not self._hashes[at]
        self._hashes[at], self._numbers[at] = hashed, number
        if self._count > _FULL * len(self._hashes):
            self._grow()
        return before

    def add_all(self, keys: Sequence[str], numbers: Sequence[int]) -> int | None:
        """Stop at the first key that it has already, and return the position of that."""
        while self._count + len(keys) > _FULL * len(self._hashes):
            self._grow()
        hashes, own, size = self._hashes, self._numbers, len(self._hashes)
        self._count += len(keys)
        for position, hashed in enumerate(map(hash, keys)):
            at = (hashed := hashed or 1) % size
            while found := hashes[at]:
                if found == hashed:
                    return position
                at = (at or size) - 1
            hashes[at], own[at] = hashed, numbers[position]
        return None

    def _place_of(self, hashed: int) -> int:
        """Return where it is, or else the free place where it belongs."""
        hashes = self._hashes
        at = hashed % len(hashes)
        while (found := hashes[at]) and found != hashed:
            at = (at or len(hashes)) - 1
        return at

    def _make(self, size: int) -> None:
        self._hashes, self._numbers = array("q", [0]) * size, array("i", [0]) * size

    def _grow(self) -> None:
        entries = zip(self._hashes, self._numbers, strict=True)
        self._make(2 * len(self._hashes))
        for hashed, number in entries:
            if hashed:
                at = self._place_of(hashed)
                self._hashes[at], self._numbers[at] = hashed, number
