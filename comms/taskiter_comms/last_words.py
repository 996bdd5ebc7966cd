"""
Lines that the supervisor logs if the task's process dies without having erased them.

They are in memory that the two processes share, so a line costs no request and outlasts a SIGKILL. The supervisor
makes that memory, and sends its descriptor in answer to a `handshake.LAST_WORDS` request.
"""

from __future__ import annotations

import mmap
import os
import struct
import tempfile
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

LINE_BYTES = 128
"""A longer line is cut."""
MOST_LINES = 100_000

_put_line = struct.Struct(f"{LINE_BYTES}s").pack_into


class LastWords:
    """The task's side. Any thread may use it, each for other lines."""

    def __init__(self, descriptor: int) -> None:
        try:
            self._memory = mmap.mmap(descriptor, 0)
        finally:
            os.close(descriptor)

    def line(self, number: int) -> Callable[[bytes], None]:
        """Return what sets that line to a text in UTF-8. An empty one erases it."""
        return partial(_put_line, self._memory, number * LINE_BYTES)


def new_file(lines: int) -> BinaryIO:
    """For the supervisor. Where the system allows, it is not on a disk, which could fill up under the task."""
    file = open(os.memfd_create("last-words"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(lines * LINE_BYTES)
    return file


def read(file: BinaryIO) -> list[str]:
    data = os.pread(file.fileno(), MOST_LINES * LINE_BYTES, 0)
    lines = (data[start : start + LINE_BYTES] for start in range(0, len(data), LINE_BYTES))
    return [line.partition(b"\0")[0].decode(errors="ignore") for line in lines if line[0]]
