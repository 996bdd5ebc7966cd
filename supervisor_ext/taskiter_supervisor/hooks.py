"""
The wrappers that the patch table names. Every supervisor runs them, so they import nothing until a task asks.

A supervisor stays stock until its task sends the hello; from then on a `Session` serves the task.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from taskiter_comms import handshake

if TYPE_CHECKING:
    from taskiter_supervisor.session import Session

Wrapped = Callable[..., Any]

_sessions: dict[int, Session] = {}  # By the id of the SDK's object for the task process, which is unhashable.


def offer(wrapped: Wrapped, _: Any, args: Any, kwargs: Any) -> Any:
    os.environ[handshake.OFFER_VARIABLE] = handshake.VERSION
    try:
        return wrapped(*args, **kwargs)
    finally:
        os.environ.pop(handshake.OFFER_VARIABLE, None)


def await_hello(wrapped: Wrapped, process: Any, args: Any, kwargs: Any) -> Generator[None, Any, None]:
    stock = wrapped(*args, **kwargs)
    next(stock)
    while (request := (yield)).body != {"type": handshake.HELLO}:
        stock.send(request)
    from taskiter_supervisor.session import Session

    _sessions[id(process)] = Session(process, lambda: wrapped(*args, **kwargs))
    yield  # The session now reads the socket, so nothing more arrives here.


def service(wrapped: Wrapped, process: Any, args: Any, kwargs: Any) -> Any:
    session = _sessions.get(id(process))
    return wrapped(*args, **kwargs) if session is None else session.service(wrapped, *args, **kwargs)


def heartbeat(wrapped: Wrapped, operations: Any, args: Any, kwargs: Any) -> Any:
    for session in list(_sessions.values()):
        if session.is_stock_heartbeat(operations.client):
            return session.heartbeat(*args, **kwargs)
    return wrapped(*args, **kwargs)


def overtime(wrapped: Wrapped, process: Any, args: Any, kwargs: Any) -> Any:
    session = _sessions.get(id(process))
    return None if session and session.is_cleaning_up else wrapped(*args, **kwargs)


def wait(wrapped: Wrapped, process: Any, args: Any, kwargs: Any) -> Any:
    try:
        return wrapped(*args, **kwargs)
    finally:
        if session := _sessions.pop(id(process), None):
            session.close()
