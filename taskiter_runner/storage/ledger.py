"""The rows of one try in a temporary file, in the order in which they came, and where each index's row is."""

from __future__ import annotations

import os
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, compress, islice

from taskiter_runner.core.outcome import State

CODES: dict[State, int] = {"success": 1, "skipped": 2, "failed": 3}
"""One byte for each state. 0 is for an index that has no row."""

_ONLY = {state: bytes(byte == code for byte in range(256)) for state, code in CODES.items()}
_ROOM_AHEAD = 16 * 1024
_BLOCK = 16 * 1024
_WRITE_BYTES = 1024 * 1024


class Places:
    """
    Each index's state, and the offset of its row: 9 bytes an index, up to the highest so far.

    One thread writes, and any may read. An index's place counts, and not the index that is written in its row.

    :param window: The indexes that may get a row.
    """

    def __init__(self, window: range) -> None:
        self.window = window
        self._first = window.start
        self._offsets = array("q")
        self._codes = bytearray()

    def set(self, indexes: Sequence[int], codes: Iterable[int], offsets: Iterable[int]) -> None:
        own_offsets, own_codes, first = self._offsets, self._codes, self._first
        if (highest := max(indexes, default=-1) - first) >= len(own_codes):
            more = min(highest + _ROOM_AHEAD, len(self.window)) - len(own_codes)
            own_offsets += array("q", [0]) * more
            own_codes += bytes(more)
        for index, code, offset in zip(indexes, codes, offsets, strict=False):
            own_offsets[index - first] = offset  # First, for a reader's sake.
            own_codes[index - first] = code

    def has(self, index: int) -> bool:
        return index - self._first < len(self._codes) and self._codes[index - self._first] != 0

    def offset_of(self, index: int) -> int:
        return self._offsets[index - self._first]

    def first_without_row(self) -> int:
        return self._first + (len(self._codes) if (at := self._codes.find(0)) < 0 else at)

    def select(self, state: State | None, start: int, stop: int, most: int) -> tuple[list[int], list[int]]:
        """Return the first indexes of a stretch that are in a state, or in any; and their offsets."""
        codes = self._codes[start - self._first : stop - self._first]
        mask = codes if state is None else codes.translate(_ONLY[state])
        if (skipped := len(mask) - len(mask.lstrip(b"\0"))) == len(mask):
            return [], []
        mask, start = mask[skipped:], start + skipped
        indexes = list(islice(compress(range(start, stop), mask), most))
        return indexes, list(compress(self._offsets[start - self._first : indexes[-1] + 1 - self._first], mask))

    def copy(self) -> Places:
        other = Places(self.window)
        other._offsets, other._codes = self._offsets[:], self._codes[:]
        return other


class Ledger:
    """One thread at a time writes, and any may read up to `end`."""

    def __init__(self, window: range) -> None:
        self.end = 0
        self.places = Places(window)
        with self._explaining():
            self._file = tempfile.TemporaryFile(prefix="taskiter-", buffering=0)  # noqa: SIM115 - It goes with the ledger.

    def append(self, indexes: Sequence[int], states: Iterable[State], rows: Sequence[str]) -> None:
        """Set each index's row."""
        offsets = accumulate([len(row) + 1 for row in rows], initial=self.end)
        self.write("\n".join([*rows, ""]))
        self.places.set(indexes, map(CODES.__getitem__, states), offsets)

    def write(self, text: str) -> None:
        """Add whole rows to the file, and give them no place."""
        written = 0
        with self._explaining():
            while written < len(text):  # At the end, and so over whatever a write to a full disk left.
                data = text[written : written + _WRITE_BYTES].encode("ascii")
                written += os.pwrite(self._file.fileno(), data, self.end + written)
        self.end += written

    def read(self, offset: int, most: int) -> str:
        """Return the whole rows in ``most`` bytes from an offset, or if the first is longer than that, the first."""
        data = os.pread(self._file.fileno(), min(most, self.end - offset), offset)
        end = data.rfind(b"\n") + 1
        return data[:end].decode("ascii") if end else self._long_row(offset, data)

    def row_at(self, offset: int) -> str:
        return self.read(offset, 1024).partition("\n")[0]

    def rows_at(self, offsets: Iterable[int], most_bytes: int) -> list[str]:
        """Stops with the row that passes ``most_bytes``."""
        rows, block_offset, block = [], 0, ""
        for offset in offsets:
            if not 0 <= (start := offset - block_offset) < len(block):
                # A neighbour is likely to be wanted soon. After a jump, as in a shuffled input, it is not.
                is_near = -_BLOCK < start < len(block) + _BLOCK
                block_offset, block, start = offset, self.read(offset, _BLOCK if is_near else 256), 0
            rows.append(block[start : (end := block.index("\n", start))])
            if (most_bytes := most_bytes - end + start) < 0:
                break
        return rows

    def in_order(self, state: State | None = None) -> Iterator[tuple[int, str]]:
        start, stop = self.places.window.start, self.places.window.stop
        while (selected := self.places.select(state, start, stop, _ROOM_AHEAD))[0]:
            rows = self.rows_at(selected[1], _WRITE_BYTES)
            yield from zip(selected[0], rows, strict=False)
            start = selected[0][len(rows) - 1] + 1

    def _long_row(self, offset: int, beginning: bytes) -> str:
        row = bytearray(beginning)
        while (left := self.end - offset - len(row)) > 0:
            size = min(left, max(len(row), _BLOCK), _WRITE_BYTES)
            data = os.pread(self._file.fileno(), size, offset + len(row))
            if end := data.find(b"\n") + 1:
                row += data[:end]
                return row.decode("ascii")
            row += data
        return ""

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"the items' results can't be kept in the temporary folder {tempfile.tempdir or '(none is usable)'}: "
                f"{error.strerror}, after {self.end / 1e6:,.0f} MB. It needs room for all of them; make room there, "
                "or set TMPDIR on the worker to a larger folder"
            ) from error
