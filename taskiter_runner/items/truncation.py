"""Noticing that a resource's set-up empties a file, which may hold what the items of earlier tries have written."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

_CURRENT: ContextVar[Truncations | None] = ContextVar("taskiter_truncations", default=None)


class OutputEmptied(RuntimeError):
    def __init__(self, path: str) -> None:
        super().__init__(path)  # So that it comes back whole from a worker process.

    def __str__(self) -> str:
        return (
            f"its set-up has emptied {self.args[0]}, and with it whatever the items of earlier tries wrote there. "
            'Their outcomes no longer count, so the next try runs every item. To resume, open the file with mode "a"; '
            "or if it holds no work of the items, use @resource(buffered=False)"
        )


class Truncations:
    """Those of one set-up. A file that it writes anew and closes, such as a configuration, is no output."""

    def __init__(self) -> None:
        self._before: dict[str, os.stat_result] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        _install()
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def note(self, path: Any) -> None:
        """Just before it is opened."""
        with suppress(OSError, TypeError, ValueError):
            if stat.S_ISREG((found := os.stat(path)).st_mode) and found.st_size:
                self._before.setdefault(os.path.abspath(os.fsdecode(path)), found)

    def emptied(self, *, has_failed: bool) -> str | None:
        """Return a file that is still open or empty. A set-up that has failed has closed it, so there a shorter one."""
        for path, before in self._before.items():
            with suppress(OSError):
                if _is_open(before) or os.stat(path).st_size < (before.st_size if has_failed else 1):
                    return path
        return None


def _is_open(file: os.stat_result) -> bool:
    for number in os.listdir("/dev/fd"):
        with suppress(OSError):
            if os.path.samestat(os.fstat(int(number)), file):
                return True
    return False


@cache
def _install() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and (current := _CURRENT.get()) and args[2] & os.O_TRUNC:
        current.note(args[0])
