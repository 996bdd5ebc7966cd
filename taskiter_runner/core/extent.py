"""`Extent`: which indexes one task instance runs, as far as that is known."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from functools import cached_property
from itertools import compress

import msgspec

MOST_ITEMS = 10_000_000

_TO_DIGITS, _FROM_DIGITS = bytes.maketrans(b"\0\1", b"01"), bytes.maketrans(b"01", b"\0\1")
_RUN = re.compile(b"\1+")


class Packed(msgspec.Struct, frozen=True):
    """A `Selection` as it is stored."""

    count: int
    bitmap: bytes
    """Compressed. Bit ``n % 8`` of byte ``n // 8`` is set for the index ``n``."""


class Selection:
    """
    Some of an input's indexes. Like a range, it has a ``start`` and a ``stop``, but those are the whole input's.

    :param mask: A byte for each index, which is 1 for those that are in it and 0 for the others.
    """

    start = 0

    def __init__(self, mask: bytes) -> None:
        self.mask = mask
        self.stop = len(mask)
        self._count = mask.count(1)

    def __len__(self) -> int:
        return self._count

    def __contains__(self, index: int) -> bool:
        return 0 <= index < self.stop and self.mask[index] == 1

    def __iter__(self) -> Iterator[int]:
        return compress(range(self.stop), self.mask)

    def runs(self) -> Iterator[range]:
        """Yield those that follow each other."""
        return (range(*match.span()) for match in _RUN.finditer(self.mask))

    @cached_property
    def packed(self) -> Packed:
        bits = int(self.mask.translate(_TO_DIGITS)[::-1] or b"0", 2)
        return Packed(self._count, zlib.compress(bits.to_bytes(-(-self.stop // 8), "little")))


def bits_of(start: int, stop: int, own: Packed | None) -> int:
    """Return what `selected` does as a number, which has bit ``n`` set for the index ``n``."""
    if own is None:
        return (1 << stop) - (1 << start)
    return int.from_bytes(zlib.decompressobj().decompress(own.bitmap, stop // 8 + 1), "little")


def packed(indexes: range | Selection) -> Packed | None:
    return indexes.packed if isinstance(indexes, Selection) else None


def selected(start: int, stop: int, own: Packed | None) -> range | Selection:
    """Return the indexes that a report, an account or a summary is about."""
    if own is None:
        return range(start, stop)
    return Selection(f"{bits_of(start, stop, own):0{stop}b}".encode()[::-1][:stop].translate(_FROM_DIGITS))


class Extent:
    """
    Any thread may read it. If the input's length is not known, the thread that reads the input extends it.

    :param total: The length of the whole input, or None.
    :param window: The indexes to run, if not all.
    """

    def __init__(self, total: int | None, window: range | Selection | None = None) -> None:
        self.is_known = total is not None
        self.total = total or 0
        """The whole input's length, or how much of it has been read."""
        self.possible = range(MOST_ITEMS + 1 if total is None else total) if window is None else window
        """The indexes that may turn out to be in it."""

    @property
    def indexes(self) -> range | Selection:
        """Those that are known so far."""
        if isinstance(self.possible, Selection):
            return self.possible
        return range(self.possible.start, min(self.possible.stop, self.total))

    @property
    def most(self) -> int:
        """The greatest length that the whole input may turn out to have."""
        return self.total if self.is_known else MOST_ITEMS

    def reach(self, total: int, *, is_end: bool = False) -> None:
        """So much of the input has been read. Call it before anyone else sees those items."""
        if not self.is_known:
            self.total, self.is_known = checked_total(total), is_end


def checked_total(total: int) -> int:
    if total > MOST_ITEMS:
        raise ValueError(f"the input has {total:,} items, and the limit is {MOST_ITEMS:,}; make each item a batch")
    return total
