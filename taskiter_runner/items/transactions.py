"""
Seeing an item end the transaction of a connection that is written in C, as those of sqlite3 and psycopg2 are.

Its methods can't be wrapped, but a profile function hears of their calls. That slows the thread's Python code, so it
is set only while asked for, and never in place of another. SQLite's trace callback is no way: it waits for the GIL
with the connection locked, which can deadlock threads that share it.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal

Ending = Literal["commit", "rollback", "undone"]
"""The first two are about to happen. With the last, the transaction has gone without a commit."""

_COMMITS = frozenset({"commit", "__exit__", "executescript"})
"""A profile function hears of ``__exit__`` only if the block has not raised."""
_NAMES = _COMMITS | {"rollback", "execute", "executemany"}


class Watch:
    """One item's use of one connection. For that item's thread, but any may call `end`."""

    def __init__(self, connection: Any, is_idle: Callable[[], bool], hear: Callable[[Ending], None]) -> None:
        self.connection = connection
        self._is_idle = is_idle
        self._hear = hear
        self._was_open = self._has_erred = False
        self._of_thread = watches = _thread.watches
        watches.append(self)
        if sys.getprofile() is None:
            sys.setprofile(_profile)

    def end(self) -> None:
        self._of_thread.remove(self)
        self._look_after_error()
        if not _thread.watches and sys.getprofile() is _profile:
            sys.setprofile(None)

    def see(self, event: str, name: str, caller: FrameType) -> None:
        if event == "c_call":
            self._look_after_error()
            self._was_open = not self._is_idle()
            if name == "rollback" or name in _COMMITS:
                self._hear("rollback" if name == "rollback" else "commit")
        elif event == "c_exception":
            self._has_erred |= self._was_open
        elif name == "execute" and self._was_open and self._is_idle():  # It is not told the statement.
            texts = {each.strip("; \n").upper() for each in caller.f_code.co_consts if isinstance(each, str)}
            self._hear("undone" if "ROLLBACK" in texts and (self._has_erred or "COMMIT" not in texts) else "commit")

    def _look_after_error(self) -> None:
        """``with connection:`` rolls back unheard, as does ``INSERT OR ROLLBACK``."""
        if self._has_erred and self._is_idle():
            self._has_erred = False
            self._hear("undone")


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.watches: list[Watch] = []


_thread = _OfThread()


def _profile(frame: FrameType, event: str, method: Any) -> None:
    if event[1] == "_" and (name := getattr(method, "__name__", "")) in _NAMES:
        owner = getattr(method, "__self__", None)
        if hasattr(type(owner), "fetchall") and name.startswith("execute"):
            owner = getattr(owner, "connection", None)
        for watch in _thread.watches[:]:
            if watch.connection is owner:
                watch.see(event, name, frame)
