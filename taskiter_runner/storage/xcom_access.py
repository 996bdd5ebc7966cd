"""A dict of any size as XComs: itself if that is small enough, and else its pieces."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

from taskiter_runner.core import packing
from taskiter_runner.sdk import xcoms
from taskiter_runner.sdk.background import in_background
from taskiter_runner.storage.keys import RECORDS_KEY

LISTED_BYTES = 16_000
"""For a key that many task instances have. MySQL sorts their rows, and needs room for 15 of them in 256 KB."""


class XComWriter:
    """Writes for one task instance, from one thread. Pieces get smaller for good whenever the server refuses one."""

    def __init__(self, ti: Any, check_stop: Callable[[], None] = lambda: None) -> None:
        self.ti = ti
        self._check_stop = check_stop
        self._most = packing.MOST_BYTES
        self._written: dict[str, Any] = {}
        """By key, what the backend may have to purge."""

    @property
    def references(self) -> dict[str, Any]:
        return {key: stored for key, stored in self._written.items() if stored is not None}

    def put(self, key: str, value: dict[str, Any], *, keep: Collection[str]) -> None:
        """Store a value under a key that no other task instance or try has. ``keep`` is as for `packing.pack`."""
        self._in_ever_smaller_pieces(lambda: self._put(key, value, keep))

    def shrunk(self, value: dict[str, Any], *, keep: Collection[str], under: str = "taskiter.piece") -> Any:
        """Return a small form of a value, for the caller to store. What does not fit in that is stored here."""

        def shrink() -> Any:
            if packing.fits(value, min(LISTED_BYTES, self._most)):
                return value
            return self._first_piece(value, f"{under}.{secrets.token_hex(6)}", keep, LISTED_BYTES)

        return self._in_ever_smaller_pieces(shrink)

    def remove_all_but(self, names: Collection[str]) -> None:
        """Remove what was stored here under any other name. A name is the first three words of a key."""
        removals = {
            key: in_background(self._remove, key, stored)
            for key, stored in self._written.items()
            if ".".join(key.split(".")[:3]) not in names
        }
        for key, removal in removals.items():
            if removal.exception() is None:  # Otherwise the next call tries again, and so does the next try.
                del self._written[key]

    def _remove(self, key: str, stored: Any) -> None:
        xcoms.delete_stored(self.ti, key)
        if stored is not None:
            xcoms.purge(key, stored)

    def _put(self, key: str, value: dict[str, Any], keep: Collection[str]) -> None:
        self._check_stop()
        purge = partial(xcoms.purge, key) if _has_backend(key) else None
        if (stored := packing.stored_whole(value, self._most, partial(self._stored, key), purge)) is not None:
            return self._put_stored(key, stored)
        self._put_piece(key, self._first_piece(value, key, keep, self._most))

    def _first_piece(self, value: dict[str, Any], name: str, keep: Collection[str], most: int) -> Any:
        first, *others = packing.pack(value, name, keep=keep, most=self._most, first=most)
        for key, piece in zip(packing.further_keys(first), others, strict=True):
            self._put_piece(key, piece)
        return first

    def _put_piece(self, key: str, piece: Any) -> None:
        self._check_stop()
        self._put_stored(key, self._stored(key, piece))

    def _stored(self, key: str, value: Any) -> Any:
        return xcoms.store(self.ti, key, value) if _has_backend(key) else value

    def _put_stored(self, key: str, stored: Any) -> None:
        self._written[key] = None  # It may land even if the request fails.
        try:
            xcoms.put_stored(self.ti, key, stored)
        except Exception as error:
            if _has_backend(key):
                xcoms.purge(key, stored)
            if isinstance(error, packing.TooLarge):
                self._shrink_to(stored)
            raise
        if _has_backend(key):
            self._written[key] = packing.reference_in(stored, "values")

    def _shrink_to(self, refused: Any) -> None:
        """Pass over the sizes at which the same value would be sent again."""
        while (smaller := packing.smaller(self._most)) and packing.fits(refused, smaller):
            self._most = smaller

    def _in_ever_smaller_pieces(self, write: Callable[[], Any]) -> Any:
        while True:
            try:
                return write()
            except packing.TooLarge:
                if (smaller := packing.smaller(self._most)) is None:
                    raise
                self._most = smaller


class XComOwner(NamedTuple):
    """The task that has stored some parcels."""

    dag_id: str
    run_id: str
    task_id: str
    previous_pass: bool | None = False
    """Whether it did so in the previous pass of a Dag loop; None if that is not known."""

    def get(self, key: str) -> Any:
        """Return what `XComWriter.put` stored. Raises `LookupError` or `ValueError`."""
        return self.whole(self._piece(key))

    def whole(self, first: Any) -> Any:
        """Return the value that `XComWriter.shrunk` was given. Raises `LookupError` or `ValueError`."""
        return packing.whole(first, self._piece)

    def _piece(self, key: str) -> Any:
        # A slice finds it whichever instance of a mapped task wrote it; the key is unique.
        address = (self.dag_id, self.run_id, self.task_id, key, None, None)
        found = xcoms.fetch_stored(*address, previous_pass=bool(self.previous_pass))
        if not found and self.previous_pass is None and xcoms.HAS_LOOPS:
            found = xcoms.fetch_stored(*address, previous_pass=True)
        return loaded(key, found[0] if len(found) == 1 else None)


def loaded(key: str, stored: Any) -> dict[str, Any]:
    """Return the parcel or the piece for what the database holds of it. Raises `LookupError`."""
    value = stored if stored is None or key.startswith(RECORDS_KEY) else xcoms.load(stored)
    if not isinstance(value, dict):  # Object storage answers for a missing object with its path.
        raise LookupError("it is missing")
    return value


def _has_backend(key: str) -> bool:
    return not (key.startswith(RECORDS_KEY) or xcoms.is_default_backend())
