"""The supervisor's side of one task that has asked for concurrent serving, from its hello to its end."""

from __future__ import annotations

import os
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from taskiter_comms import frames
from taskiter_supervisor.answers import Answers, Handler
from taskiter_supervisor.clients import Clients
from taskiter_supervisor.dispatcher import Dispatcher
from taskiter_supervisor.outbox import Outbox

_READ_BYTES = 1 << 18
# While a grandchild holds the sockets, nothing on them tells of the task's exit.
_POLL_SECONDS = 0.1
_LAST_LINES_SECONDS = 0.25
_SECONDS_BETWEEN_DELETIONS = 10.0
"""Twice the time after which Airflow's client sends a request again."""


class Session:
    """
    Takes the request socket over from the SDK's loop, which goes on with logs, heartbeats and kills.

    Only the supervisor's own thread calls it, except that any thread may ask `is_stock_heartbeat`.
    """

    def __init__(self, process: Any, new_handler: Callable[[], Handler]) -> None:
        self._process = process
        self._thread = threading.current_thread()
        self._socket: socket.socket = process.stdin
        self._splitter = frames.Splitter()
        self._outbox = process.stdin = Outbox(self._socket)
        self._clients = process.client = Clients(process.client)
        self._answers = Answers(process, new_handler, self._outbox)
        self._dispatcher = Dispatcher(self._answers, self._clients)
        self._exited_at: float | None = None
        _, on_close = process.selector.get_key(self._socket).data
        process.selector.modify(self._socket, selectors.EVENT_READ, (self._on_readable, on_close))
        process.selector.register(self._dispatcher.bell, selectors.EVENT_READ, (self._dispatcher.answer_bell, on_close))
        self._sigterm_before: Any = None
        if self._thread is threading.main_thread():
            self._sigterm_before = signal.signal(signal.SIGTERM, self._forward)

    def service(self, stock: Callable[..., int | None], max_wait_time: float, *args: Any, **kwargs: Any) -> int | None:
        """Take one turn of the SDK's loop. The task's exit is reported only once its writes are done."""
        exit_code = stock(min(max_wait_time, _POLL_SECONDS), *args, **kwargs)
        self._dispatcher.tick()
        if exit_code is None:
            self._answers.watch_pulse()
        else:
            if self._exited_at is None:
                self._exited_at = time.monotonic()
                self._finish()
            elif time.monotonic() > self._exited_at + _LAST_LINES_SECONDS:
                # What is buffered can still be read, and then the stream ends, whoever holds the other end.
                for sock in list(self._process._open_sockets):
                    with suppress(OSError):
                        sock.shutdown(socket.SHUT_RD)
        return exit_code

    @property
    def is_cleaning_up(self) -> bool:
        """Whether the task has lately asked for some of its state to be deleted."""
        return time.monotonic() < self._dispatcher.last_deletion_at + _SECONDS_BETWEEN_DELETIONS

    def is_stock_heartbeat(self, client: object) -> bool:
        return client is self._clients.stock and threading.current_thread() is self._thread

    def heartbeat(self, *args: Any, **kwargs: Any) -> None:
        """Send a heartbeat from a worker, and keep the SDK's loop turning until it is answered."""
        dispatcher = self._dispatcher
        endings_before = dispatcher.endings_finished
        beat = dispatcher.run(lambda: self._clients.task_instances.heartbeat(*args, **kwargs), dispensable=True)
        while not beat.done():
            self._process._service_subprocess(max_wait_time=_POLL_SECONDS)
            if self._exited_at is not None:
                return
        # A heartbeat that crosses the terminal state is refused, and the SDK would kill the task for that.
        if dispatcher.endings_started == endings_before:
            beat.result()

    def close(self) -> None:
        """Leave no thread or descriptor behind, as this process may fork for its next task."""
        try:
            self._finish()
        finally:
            self._dispatcher.close()
            self._outbox.close()
            self._clients.close()
            self._process.client, self._process.stdin = self._clients.stock, self._socket

    def _finish(self) -> None:
        if self._sigterm_before is not None and signal.getsignal(signal.SIGTERM) == self._forward:
            signal.signal(signal.SIGTERM, self._sigterm_before)
        with suppress(OSError):  # Nothing more to read, or closed at the end of the stream.
            while self._receive():
                pass
        self._dispatcher.finish_writes()
        self._answers.log_last_words()

    def _on_readable(self, _: socket.socket) -> bool:
        try:
            return self._receive()
        except BlockingIOError:
            return True

    def _receive(self) -> bool:
        data = self._socket.recv(_READ_BYTES, socket.MSG_DONTWAIT)
        try:
            payloads = self._splitter.feed(data)
        except frames.ProtocolError as error:  # Where the next frame starts is unknown.
            self._answers.refuse(frames.NO_ID, str(error))
            self._socket.shutdown(socket.SHUT_RD)
            return False
        for payload in payloads:
            self._dispatcher.take(payload)
        return bool(data)

    def _forward(self, signum: int, _: object) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(self._process.pid, signum)
