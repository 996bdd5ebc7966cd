"""
Ending the wait in which a thread is blocked, with an error. Python can't end the thread itself.

- The error is in place before the wait is ended, so the thread never sees what that looks like, such as the end of a
  stream. Like Airflow's own timeout it is no ``Exception``, so clients don't retry it.
- It is raised once, so the code that tidies up may make calls of its own.
- It is raised only in a wait. Anywhere else, it could leave a lock held or an object half changed that items share.
- A query, a socket and a condition are woken. Any other wait, such as a sleep, raises when it is over.
"""

from __future__ import annotations

import logging
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import FrameType
from typing import Any

from airflow.sdk.exceptions import AirflowTaskTimeout

from taskiter_runner.core.frames import current_frames
from taskiter_runner.engine.blocked import Call
from taskiter_runner.engine.threads import in_own_thread

log = logging.getLogger("taskiter")

_FRAMES_SEARCHED = 4
_WAITS = re.compile(
    r"_?(sleep|select|poll|wait(pid)?|getaddrinfo|connect|do_handshake|recv\w*|read(into|lines?)?|sendall"
    r"|execute\w*|fetch(one|many|all)|query|callproc)"
)
_WAITS_OF_SOCKET = ("send", "write")
_SECONDS_BETWEEN_LOOKS = 0.02

_searching = threading.Lock()


class Interrupted(AirflowTaskTimeout):
    def __str__(self) -> str:
        return "the call was interrupted, because its item has timed out or its task is ending"


def interrupt(thread: int | None, is_wanted: Callable[[], bool], *, awaits_a_wait: bool = False) -> None:
    """
    It does not block. If the thread is waiting, the error is in place when this returns.

    :param is_wanted: Says whether the thread is still at the same work.
    :param awaits_a_wait: If the thread is not waiting now, its next wait is interrupted.
    """
    if thread is None:
        return
    is_raised, ends = _look(thread, is_wanted)

    def finish(is_raised: bool) -> None:
        _end(ends)
        while awaits_a_wait and not is_raised and is_wanted():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            is_raised, later_ends = _look(thread, is_wanted, only_in_wait=True)
            _end(later_ends)

    in_own_thread(partial(finish, is_raised))  # Cancelling a query is itself a request.


def _end(ends: list[Callable[[], object]]) -> None:
    for end in ends:
        try:
            end()
        except Exception as error:
            log.debug("A blocked call could not be interrupted: %r", error)


def _look(
    thread: int, is_wanted: Callable[[], bool], *, only_in_wait: bool = False
) -> tuple[bool, list[Callable[[], object]]]:
    """Put the error in place if the thread waits. Return whether it is, and what ends the wait."""
    with _searching:  # Or the variables of one search would make a connection look shared to another.
        if (frame := current_frames().get(thread)) is None:
            return False, []
        call = Call(thread, frame)
        sock = _socket_of(call)
        is_wait = _WAITS.fullmatch(call.name) or call.is_on_condition or (sock and call.name in _WAITS_OF_SOCKET)
        is_wait = is_wait and not call.is_ours
        if only_in_wait and not is_wait:
            return False, []
        ends, wakes = _cancels(call), _wakes(call, sock)
        if not is_wanted():
            return False, []
        if is_wait and call.fail_with(Interrupted):
            return True, ends + wakes
        return False, [] if is_wait else ends


def _wakes(call: Call, sock: socket.socket | None) -> list[Callable[[], object]]:
    if call.is_on_condition:
        return [call.owners()[0].release]
    return [] if sock is None else [partial(_shut_down, sock)]


class _NoByPython:
    """False, by way of Python code. An error that is in place is raised as soon as any runs."""

    def __bool__(self) -> bool:
        return False


def _shut_down(sock: socket.socket) -> None:
    if hasattr(sock, "suppress_ragged_eofs"):  # TLS asks this, and would return an empty read before our error comes.
        sock.suppress_ragged_eofs = _NoByPython()
    socket.socket.shutdown(sock, socket.SHUT_RDWR)  # Beneath TLS, whose state is the reader's.


def _cancels(call: Call) -> list[Callable[[], object]]:
    connections = {id(each): each for each in _connections_in(call.frame)}
    for thread, frame in current_frames().items() if connections else ():
        if thread not in (call.thread, threading.get_ident()):
            for shared in _connections_in(frame):  # The query that is running may be the other thread's.
                connections.pop(id(shared), None)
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


def _socket_of(call: Call) -> socket.socket | None:
    """Return the TCP socket whose method it is, or whose TLS layer's."""
    sockets = (each for each in call.owners() if issubclass(type(each), socket.socket))
    return next((each for each in sockets if each.family != socket.AF_UNIX), None)


@cache
def _has(kind: Any, *names: str) -> bool:
    return all(hasattr(kind, name) for name in names)
