"""
An HTTP proxy on loopback that misbehaves on request, to stand between a supervisor and the Execution API.

    with Proxy(stack.url) as proxy:
        proxy.add(Fault("PUT */store/ti/*", drop="reply", times=1))
        run.execute("task", api_url=proxy.url).wait()
"""

from __future__ import annotations

import http.client
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal, Self
from urllib.parse import urlsplit

_HOP_BY_HOP = {"connection", "keep-alive", "transfer-encoding", "content-length"}


@dataclass
class Response:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=lambda: {"content-type": "application/json"})


@dataclass
class Exchange:
    """One request. Its times are `time.monotonic`'s, and its header names are in lower case."""

    route: str
    """The method and the path without its query: ``GET /execution/variables/x``."""
    headers: dict[str, str]
    body: bytes
    arrived: float
    answered: float | None = None
    """When the answer was ready, whether or not it was then dropped."""
    status: int | None = None
    query: str = ""


@dataclass(eq=False)
class Fault:
    """What happens to the requests whose route matches a glob pattern. Every matching fault applies."""

    route: str = "*"
    times: int | None = None
    """How many requests it applies to; all by default."""
    after: int = 0
    """How many matching requests pass before the first."""
    delay: float = 0
    hold: threading.Event | None = None
    """The request waits until this is set."""
    status: int | None = None
    """The proxy answers with this error, and the server sees nothing."""
    answer: Callable[[Exchange], Response | None] | None = None
    """The proxy answers with this, and the server sees nothing. None lets the request pass."""
    edit: Callable[[Exchange, Response], object] | None = None
    """Changes the response, or waits, once the server has answered."""
    drop: Literal["request", "reply"] | None = None
    """The connection is closed before the server sees the request, or after it has acted on it."""
    hit: threading.Event = field(default_factory=threading.Event, init=False)
    """Set when the first request that it applies to arrives."""
    matched: int = field(default=0, init=False)


class Proxy:
    """Serves for the length of a ``with`` block. Any thread may call any method."""

    def __init__(self, upstream: str) -> None:
        self._upstream = urlsplit(upstream).netloc
        self._lock = threading.Lock()
        self._faults: list[Fault] = []
        self._exchanges: list[Exchange] = []
        self._connections: set[socket.socket] = set()
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()
        self._hang_up()

    def add(self, fault: Fault) -> Fault:
        with self._lock:
            self._faults.append(fault)
        return fault

    def remove(self, fault: Fault) -> None:
        with self._lock:
            self._faults.remove(fault)

    @contextmanager
    def outage(self, route: str = "*") -> Iterator[Fault]:
        """Drop every matching request for the length of a ``with`` block."""
        fault = self.add(Fault(route, drop="request"))
        try:
            yield fault
        finally:
            self.remove(fault)

    def exchanges(self, route: str = "*") -> list[Exchange]:
        """Return the matching requests so far, in the order they arrived."""
        with self._lock:
            return [exchange for exchange in self._exchanges if fnmatchcase(exchange.route, route)]

    def _respond(self, exchange: Exchange) -> Response | None:
        """Return the response, or None to drop the connection."""
        faults = self._note(exchange)
        for fault in faults:
            self._closed.wait(fault.delay)
            while fault.hold and not fault.hold.wait(0.05) and not self._closed.is_set():
                pass
        if self._closed.is_set() or any(fault.drop == "request" for fault in faults):
            return None
        response = next(filter(None, (_made_up(fault, exchange) for fault in faults)), None)
        response = response or self.forward(exchange)
        for fault in faults:
            if fault.edit:
                fault.edit(exchange, response)
        exchange.answered, exchange.status = time.monotonic(), response.status
        return None if any(fault.drop for fault in faults) else response

    def _note(self, exchange: Exchange) -> list[Fault]:
        applied = []
        with self._lock:
            self._exchanges.append(exchange)
            for fault in self._faults:
                if fnmatchcase(exchange.route, fault.route):
                    fault.matched += 1
                    number = fault.matched - fault.after
                    if number > 0 and (fault.times is None or number <= fault.times):
                        fault.hit.set()
                        applied.append(fault)
        return applied

    def forward(self, exchange: Exchange) -> Response:
        """Have the server carry out a request, perhaps again and long after its sender has moved on."""
        method, _, path = exchange.route.partition(" ")
        target = f"{path}?{exchange.query}" if exchange.query else path
        with closing(http.client.HTTPConnection(self._upstream)) as server:
            server.request(method, target, exchange.body or None, exchange.headers)
            answer = server.getresponse()
            return Response(answer.status, answer.read(), _end_to_end(answer.getheaders()))

    def _hang_up(self) -> None:
        for connection in self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


def _made_up(fault: Fault, exchange: Exchange) -> Response | None:
    if fault.status:
        return Response(fault.status, b'{"detail": {"reason": "injected", "message": "The proxy made this error"}}')
    return fault.answer(exchange) if fault.answer else None


def _end_to_end(headers: list[tuple[str, str]]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers if name.lower() not in _HOP_BY_HOP}


class _Server(ThreadingHTTPServer):
    request_queue_size = 256
    proxy: Proxy


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        self.server.proxy._connections.add(self.connection)
        try:
            with suppress(OSError, http.client.HTTPException):  # Either side has gone, which the other then sees.
                super().handle()
        finally:
            self.server.proxy._connections.discard(self.connection)

    def _serve(self) -> None:
        length = int(self.headers.get("content-length", 0))
        body = self.rfile.read(length)
        path, _, query = self.path.partition("?")
        headers = _end_to_end(self.headers.items())
        exchange = Exchange(f"{self.command} {path}", headers, body, time.monotonic(), query=query)
        response = self.server.proxy._respond(exchange) if len(body) == length else None
        if response is None:
            self.close_connection = True
            return
        headers = {**response.headers, "content-length": str(len(response.body))}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        content = b"" if self.command == "HEAD" else response.body
        self.wfile.write(f"HTTP/1.1 {response.status} \r\n{head}\r\n".encode("latin-1") + content)

    do_DELETE = do_GET = do_HEAD = do_PATCH = do_POST = do_PUT = _serve

    def log_message(self, *_: Any) -> None:
        pass
