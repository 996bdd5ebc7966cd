"""A dict of any size as XComs: itself if that is small enough, and else its pieces."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from taskiter_runner.core import packing
from taskiter_runner.sdk import xcoms

LISTED_BYTES = 16_000
"""For a key that many task instances have. MySQL sorts their rows, and needs room for 15 of them in 256 KB."""


class Parcels:
    """Writes for one task instance, from one thread. Pieces get smaller for good whenever the server refuses one."""

    def __init__(self, ti: Any, check_stop: Callable[[], None] = lambda: None) -> None:
        self.ti = ti
        self._check_stop = check_stop
        self._most = packing.MOST_BYTES

    def put(self, key: str, value: dict[str, Any], *, keep: Collection[str]) -> None:
        """Store a value under a key that no other task instance or try has. ``keep`` is as for `packing.pack`."""
        self._in_ever_smaller_pieces(lambda: self._put(key, value, keep))

    def shrunk(self, value: dict[str, Any], *, keep: Collection[str]) -> Any:
        """Return a small form of a value, for the caller to store. What does not fit in that is stored here."""

        def shrink() -> Any:
            if packing.fits(value, min(LISTED_BYTES, self._most)):
                return value
            return self._first_piece(value, f"taskiter.piece.{secrets.token_hex(6)}", keep, LISTED_BYTES)

        return self._in_ever_smaller_pieces(shrink)

    def _put(self, key: str, value: dict[str, Any], keep: Collection[str]) -> None:
        self._check_stop()
        is_small = packing.fits(value, self._most)
        if is_small or not xcoms.is_default_backend():  # A backend may well keep it whole, outside the database.
            stored = xcoms.store(self.ti, key, value)
            if is_small or packing.fits(stored, self._most):
                return self._put_stored(key, stored)
            xcoms.purge(key, stored)
        self._put_piece(key, self._first_piece(value, key, keep, self._most))

    def _first_piece(self, value: dict[str, Any], name: str, keep: Collection[str], most: int) -> Any:
        first, *others = packing.pack(value, name, keep=keep, most=self._most, first=most)
        for key, piece in zip(packing.further_keys(first), others, strict=True):
            self._put_piece(key, piece)
        return first

    def _put_piece(self, key: str, piece: Any) -> None:
        self._check_stop()
        self._put_stored(key, xcoms.store(self.ti, key, piece))

    def _put_stored(self, key: str, stored: Any) -> None:
        try:
            xcoms.put_stored(self.ti, key, stored)
        except Exception:
            xcoms.purge(key, stored)
            raise

    def _in_ever_smaller_pieces(self, write: Callable[[], Any]) -> Any:
        while True:
            try:
                return write()
            except packing.TooLarge:
                if self._most // 2 < packing.LEAST_BYTES:
                    raise
                self._most //= 2


class Holder(NamedTuple):
    """The task that has stored some parcels."""

    dag_id: str
    run_id: str
    task_id: str
    previous_pass: bool | None = False
    """Whether it did so in the previous pass of a Dag loop; None if that is not known."""

    def get(self, key: str) -> Any:
        """Return what `Parcels.put` stored. Raises `LookupError` or `ValueError`."""
        return self.whole(self._piece(key))

    def whole(self, first: Any) -> Any:
        """Return the value that `Parcels.shrunk` was given. Raises `LookupError` or `ValueError`."""
        return packing.unpack([first, *map(self._piece, packing.further_keys(first))])

    def _piece(self, key: str) -> Any:
        # A slice finds it whichever instance of a mapped task wrote it; the key is unique.
        address = (self.dag_id, self.run_id, self.task_id, key, None, None)
        found = xcoms.fetch_stored(*address, previous_pass=bool(self.previous_pass))
        if not found and self.previous_pass is None and xcoms.HAS_LOOPS:
            found = xcoms.fetch_stored(*address, previous_pass=True)
        # Object storage answers for a missing object with its path.
        if len(found) != 1 or not isinstance(value := xcoms.load(found[0]), dict):
            raise LookupError("it is missing")
        return value
