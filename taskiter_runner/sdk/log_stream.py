"""
The task's stream of log lines to its supervisor, written without letting go of the GIL.

A plain write hands the GIL to another thread and has to win it back, and meanwhile it holds the lock of all who log.
With many threads that costs more than the line. Nothing is buffered here, so a crash loses no line.
"""

from __future__ import annotations

import ctypes
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import structlog
from structlog._output import WRITE_LOCKS

from taskiter_runner.core.frames import current_frames

_send = ctypes.PyDLL(None).send
_send.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int)
_send.restype = ctypes.c_ssize_t


class LogStream:
    """Stands in for an unbuffered file around a socket. Its writers hold the lock that the file's own do."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._descriptor = file.fileno()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def write(self, line: bytes) -> None:
        rest = line[max(0, _send(self._descriptor, line, len(line), socket.MSG_DONTWAIT)) :]
        while rest:  # The supervisor has fallen behind, or there is an error to raise.
            rest = rest[self._file.write(rest) :]

    def flush(self) -> None:
        pass


def threads_at_the_log() -> set[int]:
    """Return those that are writing a line, or are waiting for their turn to."""
    modules = ("logging", "structlog._output", __name__)
    return {thread for thread, frame in current_frames().items() if frame.f_globals.get("__name__") in modules}


@contextmanager
def quick_log_stream() -> Iterator[None]:
    """Meanwhile, new loggers write to a `LogStream`. Each operator and hook has a new one."""
    factory: Any = structlog.get_config()["logger_factory"]
    file: Any = getattr(factory, "io", None)
    if type(file).__name__ != "FileIO" or file not in WRITE_LOCKS or not stat.S_ISSOCK(os.fstat(file.fileno()).st_mode):
        yield
        return
    factory.io = LogStream(file)
    WRITE_LOCKS[factory.io] = WRITE_LOCKS[file]
    try:
        yield
    finally:
        factory.io = file
