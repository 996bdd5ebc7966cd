"""Inside a worker: the main thread runs one attempt after another, and a second thread waits for a kill."""

from __future__ import annotations

import _thread
import asyncio
import contextvars
import mmap
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Coroutine, Hashable, Iterable, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import psutil

from taskiter_runner import options
from taskiter_runner.core import current, thread_life
from taskiter_runner.core.block import Block, Slice
from taskiter_runner.core.outcome import Outcome
from taskiter_runner.engine.admission import Admission
from taskiter_runner.engine.attempt import ENDED, Attempt, Rules
from taskiter_runner.engine.children import descendants, kill_all
from taskiter_runner.engine.forks import flush_output, leave
from taskiter_runner.engine.processes.server import WorkerPipes
from taskiter_runner.engine.processes.wire import PackedError, dumps
from taskiter_runner.engine.running import Running
from taskiter_runner.items.factory import TaskFactory
from taskiter_runner.items.resources import patience
from taskiter_runner.sdk import forked, process
from taskiter_runner.sdk.isolation.sharing import SharedValueChanged
from taskiter_runner.sdk.lookups import Lookups

EQUIP = b"equip"
"""Asks a worker to open the resources."""
CLOSE = b"close"
"""Asks it to close what it keeps, and to check the shared values. Any other request has the fields of a slice."""

_WORK_PER_CHECK = 20
"""Comparing the shared values with their originals takes at most one part in so many of a worker's time."""


class WorkerReply(NamedTuple):
    """The answer to any request."""

    returned: tuple[Any, ...] | None = None
    """Unless the call has failed: the fields of its outcome, from ``values`` to ``assets``, with the errors packed."""
    error: PackedError | None = None
    pushed: Mapping[str, str] = {}
    label: str | None = None
    """Only if it comes from ``map_index_template``, which can read what the item put into its context."""
    is_unflushed: bool = False
    took: frozenset[int] = frozenset()
    secrets: Sequence[str] = ()
    """Those that the worker has come to mask since its last reply."""
    changed: str | None = None
    """The complaint, if an item has changed a value that all items share."""
    refusal: str | None = None
    """The complaint, if one has tried to."""
    held: Any = None
    """Pickled, the values that a step hands on in memory."""


class Worker:
    """
    Made in the task and copied into each worker by the fork, or made in a worker that has parsed the Dag file.

    Each worker shares lookups between its own items, and starts afresh once any worker has written a variable.
    """

    def __init__(self, factories: Mapping[int, TaskFactory], last_write: mmap.mmap) -> None:
        """:param factories: Those of the steps that it runs, by number."""
        self._builders = [factory.builder for factory in factories.values()]
        self._stop = self._builders[0].parent.stop
        self._resources = self._builders[0].parent.resources
        self._has_closed: futures.Future[None] = futures.Future()
        self._running = Running()
        self._outcomes: list[Outcome] = []
        # Retries, limits and timeouts stay with the task.
        self._rules = {
            number: Rules(factory.task_for, self._outcomes.append, Admission(1), self._running, self._stop)
            for number, factory in factories.items()
        }
        self._ending = threading.Lock()
        self._runner = asyncio.Runner()
        self._awaited: tuple[asyncio.Task[Any], futures.Future[None]] | None = None
        self._secrets = forked.NewSecrets()
        self._next_check = 0.0
        self._last_write = last_write
        self._seen_write: bytes | None = None

    def serve(self, pipes: WorkerPipes) -> None:
        self._work = pipes.work
        process.die_of_segfaults()
        for builder in self._builders:
            builder.fingerprints.switch_off()
        forked.take_own_log_stream()
        if numpy_random := sys.modules.get("numpy.random"):  # Or all workers would draw the same numbers.
            numpy_random.seed()
        signal.signal(signal.SIGTERM, self._on_sigterm)
        threading.Thread(target=self._await_kill, args=(pipes,), name="taskiter-kill", daemon=True).start()
        with suppress(EOFError, OSError):
            pipes.work.send_bytes(b"")  # It is up, so an attempt that it gets from now on begins at once.
            while True:
                reply = contextvars.copy_context().run(self._answer, pipes.work.recv_bytes())
                if self._stop.cause:  # It may have returned only because of its on_kill(), or of the same signal.
                    break
                flush_output()
                pipes.work.send_bytes(pickle.dumps(tuple(reply)))
        self._close_mine()
        self._has_closed.set_result(None)
        threading.Event().wait()  # Another thread may be in the middle of on_kill(), and ends the process.

    def _answer(self, request: bytes) -> WorkerReply:
        try:
            if request == CLOSE:
                self._close_mine()
                self._resources.close()
                failure = self._resources.teardown_error
                return WorkerReply(error=PackedError.of(failure) if failure else None, changed=self._changed_value())
            self._share_lookups()
            reply = self._equip() if request == EQUIP else self._run(Slice(Block([]), *pickle.loads(request)))
        except BaseException as error:
            reply = WorkerReply(error=PackedError.of(error))
        changed = self._changed_value() if time.monotonic() >= self._next_check else None
        refusal = next((str(each.refusal) for each in self._builders if each.refusal), None)
        return reply._replace(secrets=self._secrets.take(), changed=changed, refusal=refusal)

    def _share_lookups(self) -> None:
        if (last_write := self._last_write[:]) != self._seen_write:
            self._seen_write, current.lookups = last_write, _AnnouncingLookups(self._last_write)

    def _equip(self) -> WorkerReply:
        for builder in self._builders:
            for supply in builder.supplies:
                self._await(supply.aget()) if builder.parent.recipe.pattern.seems_async else supply.get()
        return WorkerReply()

    def _close_mine(self) -> None:
        """Close what only the main thread can."""
        if self._resources:
            self._runner.get_loop().run_until_complete(self._resources.aclose())
        thread_life.close_mine()

    def _run(self, given: Slice) -> WorkerReply:
        attempt = Attempt(self._rules[given.step], given)
        attempt.prepare(time.monotonic())
        if attempt.phase is not ENDED and not attempt.task.is_equipped:
            attempt.task.equip()  # They are all open, and every step is on this thread.
        while attempt.phase is not ENDED and attempt.begin_step(time.monotonic()):
            self._await(attempt.wait()) if attempt.awaits else attempt.call()
            attempt.end_step(time.monotonic())
        self._stop.check()
        outcome, task = self._outcomes.pop(), attempt.task
        label = task.label if task.builder.labels.needs_context else None
        task.release()
        reply = WorkerReply(pushed=dict(task.xcoms), label=label, is_unflushed=task.is_unflushed, took=task.took)
        if outcome.errors and outcome.has_raised:
            return reply._replace(error=PackedError.of(outcome.errors[0]))
        errors = {offset: PackedError.of(error) for offset, error in (outcome.errors or {}).items()}
        returned = outcome.values, errors, outcome.skips, outcome.pushed, outcome.outputs, outcome.assets
        return reply._replace(returned=returned, held=outcome.held and _pickled(outcome.held))

    def _await(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Every item gets the same loop, so a client that one of them has made serves the next."""
        ended: futures.Future[None] = futures.Future()
        loop = self._runner.get_loop()
        self._awaited = awaited, _ = loop.create_task(coroutine), ended
        try:
            if self._stop.cause:
                awaited.cancel()
            return loop.run_until_complete(awaited)
        finally:
            self._awaited = None
            ended.set_result(None)

    def _await_kill(self, pipes: WorkerPipes) -> None:
        try:
            pipes.control.recv_bytes()
        except (EOFError, OSError):  # The task was killed outright, and the fork server would cut on_kill() short.
            _leave_with_children()
        self._stop.set(RuntimeError("the task has told this worker to stop"))
        self._end()

    def _on_sigterm(self, *_: object) -> None:
        self._stop.set(RuntimeError("this worker was told to stop (SIGTERM)"))
        _thread.start_new_thread(self._end, ())  # Unlike threading, it takes no lock.

    def _end(self) -> None:
        self._ending.acquire()  # For good: a second caller must not cut the first one's on_kill() short.
        children = set()
        try:
            children = descendants()  # Now, since on_kill() may end a process and orphan its children.
            ending = self._running.kill_all()
            if awaited := self._awaited:
                awaited[0].get_loop().call_soon_threadsafe(awaited[0].cancel)
                ending.append(awaited[1])
            if self._resources:
                with socket.socket(fileno=os.dup(self._work.fileno())) as work, suppress(OSError):
                    work.shutdown(socket.SHUT_RD)  # An idle main thread now goes on to close what is its own.
                futures.wait([*ending, self._has_closed], patience())
                self._resources.close()
            futures.wait(ending, options.kill_grace_seconds())
        finally:
            _leave_with_children(children)

    def _changed_value(self) -> str | None:
        began = time.monotonic()
        try:
            for builder in self._builders:
                builder.check_shared_values()
        except SharedValueChanged as error:
            return str(error)
        self._next_check = began + _WORK_PER_CHECK * (time.monotonic() - began)
        return None


def _pickled(held: list[Any]) -> bytes:
    try:
        return dumps(held)
    except Exception as error:
        raise TypeError(
            f'its value has to leave the worker process, and can\'t ({error}); use run_in="thread"'
        ) from error


def new_last_write() -> mmap.mmap:
    """Return the memory in which the workers that are forked from here announce that they have written a variable."""
    return mmap.mmap(-1, 8)


def refuse_to_serve(pipes: WorkerPipes, reason: BaseException) -> None:
    """In place of `Worker.serve`. The task fails with the reason."""
    with suppress(OSError):
        pipes.work.send_bytes(pickle.dumps(PackedError.of(reason)))


def _leave_with_children(seen_earlier: Iterable[psutil.Process] = ()) -> NoReturn:
    """Once this process has gone, nothing can find a child that has a session of its own."""
    try:
        kill_all({*seen_earlier, *descendants()})
    finally:
        leave(128 + signal.SIGTERM)


class _AnnouncingLookups(Lookups):
    def __init__(self, last_write: mmap.mmap) -> None:
        super().__init__(options.lookup_cache_seconds())
        self._last_write = last_write

    def forget(self, key: Hashable) -> None:
        super().forget(key)
        self._last_write[:] = os.urandom(len(self._last_write))
