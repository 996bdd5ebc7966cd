"""Writing and reading our own XComs, in pieces that every database and proxy takes."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from taskiter_runner.core import packing
from taskiter_runner.sdk import xcoms
from taskiter_runner.sdk.background import in_background
from taskiter_runner.storage.keys import RECORDS_KEY

T = TypeVar("T")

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

    def has_backend(self, key: str) -> bool:
        return not (key.startswith(RECORDS_KEY) or xcoms.is_default_backend())

    def put(self, key: str, piece: dict[str, Any]) -> None:
        """Store a piece under a key that no other task instance or try has."""
        self._check_stop()
        self._put_stored(key, xcoms.store(self.ti, key, piece) if self.has_backend(key) else piece)

    def put_if_kept_elsewhere(self, key: str, value: dict[str, Any]) -> bool:
        """The same for a large value, unless the backend would keep it in the database. Say whether it is stored."""
        self._check_stop()
        if is_small := packing.fits(stored := xcoms.store(self.ti, key, value), self._most):
            self._put_stored(key, stored)
        else:
            xcoms.purge(key, stored)
        return is_small

    def shrunk(self, value: dict[str, Any], *, keep: Collection[str], under: str = "taskiter.piece") -> Any:
        """Return a small form of a manifest, for the caller to store. What does not fit in that is stored here."""

        def shrink(most: int) -> Any:
            if packing.fits(value, min(LISTED_BYTES, most)):
                return value
            name = f"{under}.{secrets.token_hex(6)}"
            first, *others = packing.pack(value, name, keep=keep, most=most, first=LISTED_BYTES)
            for key, piece in zip(packing.further_keys(first), others, strict=True):
                self.put(key, piece)
            return first

        return self.in_ever_smaller_pieces(shrink)

    def in_ever_smaller_pieces(self, write: Callable[[int], T]) -> T:
        """:param write: Is told how large a piece may be."""
        while True:
            try:
                return write(self._most)
            except packing.TooLarge:
                if (smaller := packing.smaller(self._most)) is None:
                    raise
                self._most = smaller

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

    def _put_stored(self, key: str, stored: Any) -> None:
        self._written[key] = None  # It may land even if the request fails.
        try:
            xcoms.put_stored(self.ti, key, stored)
        except Exception as error:
            if self.has_backend(key):
                xcoms.purge(key, stored)
            if isinstance(error, packing.TooLarge):
                self._shrink_to(stored)
            raise
        if self.has_backend(key):
            self._written[key] = packing.reference_in(stored, "segment")

    def _shrink_to(self, refused: Any) -> None:
        """Pass over the sizes at which the same value would be sent again."""
        while (smaller := packing.smaller(self._most)) and packing.fits(refused, smaller):
            self._most = smaller


class XComOwner(NamedTuple):
    """The task that has stored some XComs."""

    dag_id: str
    run_id: str
    task_id: str
    previous_pass: bool | None = False
    """Whether it did so in the previous pass of a Dag loop; None if that is not known."""

    def get(self, key: str) -> Any:
        """Return what one of its instances has under a unique key. Raises `LookupError` or `ValueError`."""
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
    """Return the value for what the database holds of it. Raises `LookupError`."""
    value = stored if stored is None or key.startswith(RECORDS_KEY) else xcoms.load(stored)
    if not isinstance(value, dict):  # Object storage answers for a missing object with its path.
        raise LookupError("it is missing")
    return value
