"""The rows of one try in a temporary file, in the order in which they came, and where each index's row is."""

from __future__ import annotations

import os
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Literal

from taskiter_runner.core import fingerprint as fingerprints
from taskiter_runner.sdk.xcom_keys import check_key
from taskiter_runner.storage import codec, rows

_ABSENT = -1
_SKIPPED, _HAS_EXTRAS = 1, 2
_ROOM_AHEAD = 16 * 1024
_BLOCK = 16 * 1024
_WRITE_BYTES = 1024 * 1024


class Ledger:
    """
    Memory is 8 bytes an index up to the highest so far, and 17 in a try that resumes.

    `restore` comes before all else. Then one thread writes, and any may call `kept_state` and read up to `end`.

    :param window: The indexes that may get a row.
    """

    def __init__(self, window: range) -> None:
        self.end = 0
        self.restored = 0
        """For how many indexes an earlier try left a row."""
        self._window = window
        self._first = window.start
        with self._explaining():
            self._file = tempfile.TemporaryFile(prefix="taskiter-", buffering=0)  # noqa: SIM115 - It goes with the ledger.
        self._offsets = array("q")
        self._fingerprints = array("Q")
        self._flags = bytearray()

    def restore(self, text: str) -> list[Exception]:
        """Take over the rows of a checkpoint, and return the errors of those whose values can't be had again."""
        errors, offset = [], self.end
        self._write(text)  # First, so that whatever raises, no index points past the file's end.
        for row in text.split("\n")[:-1]:
            index, fingerprint, value, extras = rows.read(row)
            try:
                for key, _ in rows.pushed_in(extras) if extras else ():
                    check_key(key)  # An earlier release stored such rows, and could then never publish them.
                if codec.needs_serde(row):
                    for each in (value, *(text for _, text in rows.pushed_in(extras))):
                        if each not in (rows.SKIPPED, rows.NO_VALUE):
                            codec.decode(each)
            except Exception as error:
                errors.append(error)
            else:
                if index in self._window:
                    if (at := index - self._first) >= len(self._flags):
                        self._make_room(at, is_restoring=True)
                    self.restored += self._offsets[at] == _ABSENT
                    self._offsets[at], self._fingerprints[at] = offset, fingerprint
                    self._flags[at] = _SKIPPED * (value == rows.SKIPPED) | _HAS_EXTRAS * bool(extras)
            offset += len(row) + 1
        return errors

    def kept_state(self, index: int, fingerprint: int) -> Literal["success", "skipped"] | None:
        """Return how this very item ended in an earlier try, if it did. Only for a ledger with `restored` rows."""
        at = index - self._first
        if fingerprint == fingerprints.NONE or at >= len(self._fingerprints) or self._fingerprints[at] != fingerprint:
            return None
        return "skipped" if self._flags[at] & _SKIPPED else "success"

    def kept_extras(self, index: int) -> str:
        return rows.extras_of(self.row(index)) if self._flags[index - self._first] & _HAS_EXTRAS else ""

    def row(self, index: int) -> str:
        """Return the latest row of an index that has one."""
        return self.read(self._offsets[index - self._first], 1).partition("\n")[0]

    def append(self, new: Iterable[tuple[int, str | None]]) -> None:
        """Set each index's row. None takes away the one that an earlier try left."""
        offsets, first, offset = self._offsets, self._first, self.end
        unwritten: list[str] = []
        for index, row in new:
            if index - first >= len(offsets):
                self._make_room(index - first)
            if row is None:
                offsets[index - first] = _ABSENT
                continue
            offsets[index - first] = offset
            offset += len(row) + 1
            unwritten.append(row)
            if offset - self.end > _WRITE_BYTES:
                self._write("\n".join([*unwritten, ""]))
                unwritten.clear()
        if unwritten:
            self._write("\n".join([*unwritten, ""]))

    def read(self, offset: int, most: int) -> str:
        """Return the whole rows in ``most`` bytes from an offset, or if the first is longer than that, the first."""
        data = os.pread(self._file.fileno(), min(most, self.end - offset), offset)
        end = data.rfind(b"\n") + 1
        return data[:end].decode("ascii") if end else self._long_row(offset, data)

    def in_order(self, stop: int | None = None) -> Iterator[str]:
        """:param stop: The end of the input. Beyond it may be the rows of an earlier try whose input was longer."""
        block_offset, block = 0, ""
        for offset in islice(self._offsets, None if stop is None else stop - self._first):
            if offset != _ABSENT:
                start = offset - block_offset
                if not 0 <= start < len(block):
                    block_offset, block, start = offset, self.read(offset, _BLOCK), 0
                yield block[start : block.index("\n", start)]

    def _make_room(self, at: int, *, is_restoring: bool = False) -> None:
        size = min(at + _ROOM_AHEAD, len(self._window))
        self._offsets += array("q", [_ABSENT]) * (size - len(self._offsets))
        if is_restoring:
            self._fingerprints += array("Q", [fingerprints.NONE]) * (size - len(self._fingerprints))
            self._flags += bytes(size - len(self._flags))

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

    def _write(self, text: str) -> None:
        written = 0
        with self._explaining():
            while written < len(text):  # At the end, and so over whatever a write to a full disk left.
                data = text[written : written + _WRITE_BYTES].encode("ascii")
                written += os.pwrite(self._file.fileno(), data, self.end + written)
        self.end += written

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
