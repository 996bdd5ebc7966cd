"""
One Execution API client for each request in flight, all with the newest token.

The stock client has ten connections, which heartbeats would queue for, and keeps whichever token came last.
"""

from __future__ import annotations

import base64
import itertools
import json
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

_borrowed: ContextVar[Any] = ContextVar("taskiter_client", default=None)


class Abandoned(BaseException):
    """Nobody is left to take the answer. Not an `Exception`, so that the SDK neither retries nor logs it."""


class _Line:
    """A client with its one connection. One thread at a time uses it; any may `cut` it."""

    def __init__(self, model: Any) -> None:
        self.client = type(model)(base_url=str(model.base_url), token="", timeout=model.timeout)
        self.client.event_hooks["request"].append(self._before_request)
        self._socket: socket.socket | None = None
        self.is_cut = False

    def cut(self) -> None:
        self.is_cut = True
        if self._socket is not None:
            with suppress(OSError):  # Called on the base class, as TLS sockets forget their state on shutdown.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def _before_request(self, request: Any) -> None:
        if self.is_cut:
            raise Abandoned
        request.extensions["trace"] = self._trace

    def _trace(self, event: str, info: dict[str, Any]) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._socket = info["return_value"].get_extra_info("socket")
            if self.is_cut:
                self.cut()
        elif self.is_cut and event.endswith(".failed"):
            raise Abandoned


class Clients:
    """
    Stands in for the SDK's client: inside `borrow` it is a client of that thread's own, elsewhere the stock one.

    Any thread may borrow. The supervisor's own thread abandons and closes.
    """

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        self._lock = threading.Lock()
        self._idle: list[_Line] = []
        self._dispensable: set[_Line] = set()
        self._abandoned = False
        self._tickets = itertools.count()
        self._token_ticket = -1

    def __getattr__(self, name: str) -> Any:
        return getattr(_borrowed.get() or self.stock, name)

    @contextmanager
    def borrow(self, *, dispensable: bool) -> Iterator[None]:
        """Lend a client. If its request is ``dispensable``, `abandon` ends it with `Abandoned`."""
        if type(self.stock._transport).__name__ != "HTTPTransport":  # A dry run, or a transport we cannot copy.
            yield
            return
        with self._lock:
            if dispensable and self._abandoned:
                raise Abandoned
            line = self._idle.pop() if self._idle else _Line(self.stock)  # The last one used is still connected.
            lent = line.client.auth = self.stock.auth
            ticket = next(self._tickets)
            if dispensable:
                self._dispensable.add(line)
        reset = _borrowed.set(line.client)
        try:
            yield
        finally:
            _borrowed.reset(reset)
            with self._lock:
                self._dispensable.discard(line)
                if line.client.auth is not lent:
                    self._keep_if_newer(line.client.auth, ticket)
                if line.is_cut:
                    line.client.close()
                else:
                    self._idle.append(line)

    def abandon(self) -> None:
        """End the dispensable requests in flight, and refuse more."""
        with self._lock:
            self._abandoned = True
            for line in self._dispensable:
                line.cut()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().client.close()

    def _keep_if_newer(self, auth: Any, ticket: int) -> None:
        if (_expiry(auth.token), ticket) > (_expiry(self.stock.auth.token), self._token_ticket):
            self.stock.auth, self._token_ticket = auth, ticket


def _expiry(token: str) -> float:
    try:
        return float(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"])
    except (LookupError, TypeError, ValueError):
        return 0
