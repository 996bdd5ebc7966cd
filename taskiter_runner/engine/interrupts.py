"""
Ending the query or the network read in which a thread is blocked. Python can't end the thread itself.

What it waits for is found among the variables of its innermost frames, so this costs nothing until an item times out.
"""

from __future__ import annotations

import logging
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import FrameType
from typing import Any

log = logging.getLogger("taskiter")

_FRAMES_SEARCHED = 4

_searching = threading.Lock()


def interrupt(thread: int | None, is_wanted: Callable[[], bool]) -> None:
    """
    It may block, as cancelling a query is itself a request.

    :param is_wanted: Says whether the thread is still at the same work.
    """
    with _searching:  # Or the variables of one search would make a connection look shared to another.
        ends = _ways_to_end(thread)
    for end in ends if is_wanted() else ():
        try:
            end()
        except Exception as error:
            log.debug("A blocked call could not be interrupted: %r", error)


def _ways_to_end(thread: int | None) -> list[Callable[[], object]]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    if thread is None or (frame := frames.pop(thread, None)) is None:
        return []
    connections = {id(each): each for each in _connections_in(frame)}
    for other in frames.values() if connections else ():
        for shared in _connections_in(other):  # The query that is running may be the other thread's.
            connections.pop(id(shared), None)
    if not connections and (sock := _socket_of(frame)):
        return [partial(socket.socket.shutdown, sock, socket.SHUT_RDWR)]  # Beneath TLS, whose state is the reader's.
    return [getattr(each, "cancel", None) or each.interrupt for each in connections.values()]


def _connections_in(frame: FrameType | None) -> Iterator[Any]:
    """Yield the DB-API connections that can cancel a query: psycopg's, SQLite's, Oracle's and the like."""
    for _ in range(_FRAMES_SEARCHED):
        if frame is None:
            return
        for value in list(frame.f_locals.values()):
            kind: Any = type(value)
            if _has(kind, "execute", "fetchall", "connection"):
                with suppress(Exception):
                    kind = type(value := value.connection)
            if _has(kind, "cursor", "commit", "cancel") or _has(kind, "cursor", "commit", "interrupt"):
                yield value
        frame = frame.f_back


def _socket_of(frame: FrameType) -> socket.socket | None:
    """Return the TCP socket, if this is the frame of a socket's own method or of its file's or stream's."""
    owner = frame.f_locals.get("self")
    sock = owner if isinstance(owner, socket.socket) else getattr(owner, "__dict__", {}).get("_sock")
    is_waiting = frame.f_code.co_name in ("read", "readinto", "recv", "recv_into", "write", "send", "do_handshake")
    return sock if is_waiting and isinstance(sock, socket.socket) and sock.family != socket.AF_UNIX else None


@cache
def _has(kind: Any, *names: str) -> bool:
    return all(hasattr(kind, name) for name in names)
