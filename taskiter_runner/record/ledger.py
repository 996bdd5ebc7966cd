"""The rows of one try in a temporary file, in the order in which they came, and where each index's row is."""

from __future__ import annotations

import os
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from typing import Literal

from taskiter_runner import fingerprint as fingerprints
from taskiter_runner.record import rows
from taskiter_runner.results import codec

_ABSENT = -1
_SKIPPED, _HAS_EXTRAS = 1, 2
_BLOCK = 16 * 1024


class Ledger:
    """
    Memory is 8 bytes an index, and 17 in a try that resumes.

    `restore` comes before all else. Then one thread writes, and any may call `kept_state` and read up to `end`.
    """

    def __init__(self, window: range) -> None:
        self.end = 0
        self.restored = 0
        """For how many indexes an earlier try left a row."""
        self._window = window
        self._first = window.start
        self._file = tempfile.TemporaryFile(prefix="taskiter-")  # noqa: SIM115 - It goes when the ledger does.
        self._offsets = array("q", [_ABSENT]) * len(window)
        self._fingerprints = array("Q")
        self._flags = bytearray()

    def restore(self, text: str) -> list[Exception]:
        """Take over the rows of a checkpoint, and return the errors of those whose values can't be had again."""
        if not self._flags:
            self._fingerprints = array("Q", [fingerprints.NONE]) * len(self._window)
            self._flags = bytearray(len(self._window))
        errors, offset = [], self.end
        self._write(text)  # First, so that whatever raises, no index points past the file's end.
        for row in text.split("\n")[:-1]:
            index, fingerprint, value, extras = rows.read(row)
            try:
                if codec.needs_serde(row):
                    for each in (value, *(text for _, text in rows.pushed_in(extras))):
                        _ = each in (rows.SKIPPED, rows.NO_VALUE) or codec.decode(each)
            except Exception as error:
                errors.append(error)
            else:
                if index in self._window:
                    at = index - self._first
                    self.restored += self._offsets[at] == _ABSENT
                    self._offsets[at], self._fingerprints[at] = offset, fingerprint
                    self._flags[at] = _SKIPPED * (value == rows.SKIPPED) | _HAS_EXTRAS * bool(extras)
            offset += len(row) + 1
        return errors

    def kept_state(self, index: int, fingerprint: int) -> Literal["success", "skipped"] | None:
        """Return how this very item ended in an earlier try, if it did. Only for a ledger with `restored` rows."""
        at = index - self._first
        if fingerprint == fingerprints.NONE or self._fingerprints[at] != fingerprint:
            return None
        return "skipped" if self._flags[at] & _SKIPPED else "success"

    def kept_extras(self, index: int) -> str:
        at = index - self._first
        return (
            rows.extras_of(self.read(self._offsets[at], 1).partition("\n")[0]) if self._flags[at] & _HAS_EXTRAS else ""
        )

    def append(self, new: Iterable[tuple[int, str | None]]) -> None:
        """Set each index's row. None takes away the one that an earlier try left."""
        offsets, first, offset, written = self._offsets, self._first, self.end, []
        for index, row in new:
            if row is None:
                offsets[index - first] = _ABSENT
            else:
                offsets[index - first] = offset
                offset += len(row) + 1
                written.append(row)
        if written:
            self._write("\n".join(written) + "\n")

    def read(self, offset: int, most: int) -> str:
        """Return the whole rows in ``most`` bytes from an offset, or if the first is longer than that, the first."""
        size = most
        while True:
            data = os.pread(self._file.fileno(), min(size, self.end - offset), offset)
            if end := data.rfind(b"\n", 0, most) + 1 or data.find(b"\n") + 1:
                return data[:end].decode("ascii")
            if offset + size >= self.end:
                return ""
            size = max(size * 4, _BLOCK)

    def in_order(self) -> Iterator[str]:
        block_offset, block = 0, ""
        for offset in self._offsets:
            if offset != _ABSENT:
                start = offset - block_offset
                if not 0 <= start < len(block):
                    block_offset, block, start = offset, self.read(offset, _BLOCK), 0
                yield block[start : block.index("\n", start)]

    def _write(self, text: str) -> None:
        self._file.seek(self.end)  # Over whatever a write to a full disk left.
        self._file.write(text.encode("ascii"))
        self._file.flush()
        self.end += len(text)
