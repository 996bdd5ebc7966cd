"""`SpillFile`: a temporary file with no name, which only grows."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class SpillFile:
    """One thread at a time appends, and any may read up to `end`."""

    def __init__(self) -> None:
        self.end = 0
        with self._explaining():
            self._file = tempfile.TemporaryFile(prefix="taskiter-", buffering=0)  # noqa: SIM115 - It goes with this.

    def append(self, pieces: Iterable[bytes]) -> int:
        """Return the offset of the first. `end` moves only once all are written."""
        start = end = self.end  # And so over whatever a write to a full disk has left.
        with self._explaining():
            for whole in pieces:
                piece = memoryview(whole)
                while piece:
                    written = os.pwrite(self._file.fileno(), piece, end)
                    piece, end = piece[written:], end + written
        self.end = end
        return start

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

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
