"""Ending a forked process, which must never go back into the code of the process that it was forked from."""

from __future__ import annotations

import os
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

depth = 0
"""How many forks have led to this process. Unlike the process id, it costs nothing to read around each step."""


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            if hasattr(stream, "finish_lines"):  # It holds back an item's unfinished line, to put a name before it.
                stream.finish_lines()
            stream.flush()


def leave(code: int) -> NoReturn:
    try:
        flush_output()
    finally:
        os._exit(code)


def leave_as_a_program(error: BaseException | None) -> NoReturn:
    """End as Python does when a program has run to its end, or has raised this."""
    try:
        if not isinstance(error, SystemExit | None):
            traceback.print_exception(error)
        elif error is None or error.code is None or isinstance(error.code, int):
            leave(getattr(error, "code", None) or 0)
        else:
            print(error.code, file=sys.stderr)
    finally:
        leave(1)


def _count_fork() -> None:
    global depth
    depth += 1


os.register_at_fork(after_in_child=_count_fork)
