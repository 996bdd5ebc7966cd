"""Runs requests on worker threads, each when its turn has come."""

from __future__ import annotations

import contextvars
import math
import socket
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from taskiter_comms import handshake
from taskiter_supervisor.answers import Answers
from taskiter_supervisor.clients import Clients
from taskiter_supervisor.order import Access, Kind, Order, Turn

# A killed task has seconds to report its failure and run its callbacks, and a read can stall for minutes.
_FAILURE_PATIENCE_SECONDS = 0.3


class Dispatcher:
    """
    Only the supervisor's own thread calls it, and only `finish_writes` and `close` wait.

    A worker that is done says so through a queue. If anything may be waiting for that, it also makes `bell` readable,
    upon which `answer_bell` is to be called.
    """

    def __init__(self, answers: Answers, clients: Clients) -> None:
        self._answers = answers
        self._clients = clients
        self._order: Order[Any] = Order()
        self._done: SimpleQueue[Turn[Any] | None] = SimpleQueue()
        # Threads start as they are needed. There is one for the heartbeat, however many requests are in flight.
        self._workers = ThreadPoolExecutor(handshake.MAX_REQUESTS + 1, "taskiter-requests")
        self.bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        self._any_waiting = False
        self._failure: tuple[Turn[Any], float] | None = None
        self.endings_started = 0
        self.endings_finished = 0
        self.last_deletion_at = -math.inf

    def take(self, payload: bytes) -> None:
        if (request := self._answers.decode(payload)) is None:
            return
        access = Access.of(request.body)
        if (request.body or {}).get("type") == "DeleteTaskStateStore":
            self.last_deletion_at = time.monotonic()
        if access.kind is Kind.LOCAL:
            self._answers.serve(request)
        elif access.kind is Kind.UNKNOWN and (objection := self._answers.objection(request)):
            self._answers.refuse(request.id, objection)
        else:
            self._collect()
            turn = self._order.add(request, access)
            if access.kind is Kind.ENDING and (request.body or {}).get("state") in ("failed", "up_for_retry"):
                self._failure = turn, time.monotonic() + _FAILURE_PATIENCE_SECONDS
            if turn.waits_for:
                self._any_waiting = True  # First, so that a worker either sees this or is collected now.
                self._collect()
            else:
                self._start([turn])

    def tick(self) -> None:
        """Catch up. A failure that has waited long enough passes the reads in flight, which are still answered."""
        self._collect()
        if self._failure and self._failure[0].waits_for and time.monotonic() > self._failure[1]:
            self._pass([turn for turn in self._order if turn.access.kind is Kind.READ and not turn.waits_for])

    def run(self, job: Callable[[], object], *, dispensable: bool, turn: Turn[Any] | None = None) -> Future[object]:
        """Start a job on a worker, with a client of its own."""

        def with_client() -> object:
            with self._clients.borrow(dispensable=dispensable):
                return job()

        future = self._workers.submit(contextvars.copy_context().run, with_client)
        future.add_done_callback(partial(self._ring, turn))
        return future

    def answer_bell(self, bell: socket.socket) -> bool:
        bell.recv(4096)
        self._collect()
        return True

    def finish_writes(self) -> None:
        """Now that the task has gone, drop its reads and wait for everything else that it asked for."""
        self._clients.abandon()
        self._pass([turn for turn in self._order if turn.access.kind is Kind.READ])
        while any(self._order):
            self._finished(self._done.get())

    def close(self) -> None:
        self._workers.shutdown()
        self.bell.close()
        self._clapper.close()

    def _start(self, turns: list[Turn[Any]]) -> None:
        ready = deque(turns)
        while ready:
            turn = ready.popleft()
            if turn.access.kind is Kind.UNKNOWN:
                self._answers.serve(turn.request)
                ready += self._order.finish(turn)
            else:
                self.endings_started += turn.access.kind is Kind.ENDING
                serve = partial(self._answers.serve, turn.request)
                self.run(serve, dispensable=turn.access.kind is Kind.READ, turn=turn)

    def _collect(self) -> None:
        while not self._done.empty():
            self._finished(self._done.get())
        self._any_waiting = any(turn.waits_for for turn in self._order)

    def _pass(self, turns: list[Turn[Any]]) -> None:
        for turn in turns:
            self._start(self._order.finish(turn))

    def _finished(self, turn: Turn[Any] | None) -> None:
        if turn is not None:
            self.endings_finished += turn.access.kind is Kind.ENDING
            self._start(self._order.finish(turn))

    def _ring(self, turn: Turn[Any] | None, future: Future[object]) -> None:
        if turn is not None and isinstance(error := future.exception(), Exception):  # No client could be made.
            self._answers.refuse(turn.request.id, repr(error))
        self._done.put(turn)
        if turn is None or self._any_waiting:
            with suppress(BlockingIOError):  # It is ringing already.
                self._clapper.send(b"!")
