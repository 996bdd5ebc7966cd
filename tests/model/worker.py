"""
One try of a task instance, by the SDK's own runner, on the main thread of this process.

A hard kill can't end this process. It cuts the try off from the server and the world, and then has it wind down.
"""

import asyncio
import gc
import importlib
import logging
import os
import pkgutil
import signal
import threading
import time
import uuid
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import httpx
import psutil
import structlog
from airflow.sdk.execution_time import task_runner

import taskiter_comms
import taskiter_runner
from taskiter_runner.core.ambient import threads
from taskiter_runner.engine.children import GroupSignalDoubt

from .histories import WRITES
from .server import DAG_ID, NotModelled, refusal

_HASTE = 5
"""The product's polls and naps are so many times shorter."""
_SLOW_ITEM_SECONDS = 3
_OPTIONS = {"AIRFLOW__TASKITER__KILL_GRACE_SECONDS": "150"}
"""So long that no stop runs out of time on a busy machine."""

_SILENT = structlog.make_filtering_bound_logger(logging.CRITICAL)(structlog.ReturnLogger(), [], {})
_PROCESS = ContextVar("process")
_skipped_seconds = 0


class Gone(Exception):
    """Raised in a thread whose process would no longer be there."""


@dataclass
class Delayed:
    carry_out: object
    kind: str
    tries: int
    requests: int


class Process:
    """
    A try's process, and its way to the server. Any thread may call `send`, `kill` and `alive`.

    :param facts: The `reference.Try` in which it notes what has really gone wrong.
    :param delayed: This instance's writes that are still on their way. ``on_late`` hears of each as it lands.
    """

    def __init__(self, server, world, instance, step, facts, delayed, on_late):
        self.world, self.step, self.facts = world, step, facts
        self._server, self._instance = server, instance
        self._delayed, self._on_late = delayed, on_late
        self._lock = threading.RLock()
        self.polls = Counter()
        """By thread, how often it has begun a short wait."""
        self.sent = Counter()
        self._is_gone = False
        self._ending = self._unknown = None

    def run(self, task):
        instance = self._instance
        from_server = self._server.start(instance)
        self._id = instance.id
        self._ti = ti = task_runner.RuntimeTaskInstance.model_construct(
            **{name: vars(instance)[name] for name in ("id", "task_id", "map_index", "try_number", "max_tries")},
            dag_id=DAG_ID,
            run_id=self._server.run_id,
            dag_version_id=uuid.UUID(int=0),
            task=task,
            bundle_instance=SimpleNamespace(name="model", version=None, path="."),
            start_date=instance.start_date,
            state="running",
            _ti_context_from_server=from_server,
        )
        _PROCESS.set(self)
        with suppress(Gone):
            context = ti.get_template_context()
            state, _, error = task_runner.run(ti, context, _SILENT)
            context["exception"] = self.facts.error = error
            task_runner.finalize(ti, state, context, _SILENT, error)
        with self._lock:
            self._is_gone = True
        if self._unknown:
            raise self._unknown
        if instance.state == "running" and self._ending and self.facts.kill != "hard":
            self._server.end(instance, self._ending)
        elif instance.state == "running":
            self._server.lose(instance)
        self.facts.state = instance.state
        self._land(lambda write: not write.tries)
        for write in self._delayed:
            write.tries -= 1

    @contextmanager
    def alive(self):
        """Meanwhile it is not killed, and no other thread of it reaches the server or the world."""
        with self._lock:
            if self._is_gone:
                raise Gone
            yield

    def kill(self):
        with self._lock:
            if not self.facts.kill:
                self.facts.kill = "hard" if self.step.kill.hard else "soft"
                self._is_gone = self.step.kill.hard
                self._ti.task.on_kill()

    def be_slow(self):
        """Let enough time pass for all that the task does now and then."""
        global _skipped_seconds
        self._await_polls()
        with self.alive():
            _skipped_seconds += 0 if self.facts.kill else _SLOW_ITEM_SECONDS
        self._await_polls()

    def _await_polls(self):
        """Return once each thread that polls has looked again and done what it found, or after a while."""
        before, deadline = dict(self.polls), time.monotonic() + 0.05
        time.sleep(0.002)
        while time.monotonic() < deadline and any(t.is_alive() and self.polls[t] == n for t, n in before.items()):
            time.sleep(0.002)

    def send(self, request):
        kind = type(request).__name__
        with self.alive():
            self._land(lambda write: not write.tries and not write.requests)
            for write in self._delayed:
                write.requests -= not write.tries
            if self.step.kill and self.step.kill.at == self.sent.total():
                self.kill()
            self.sent[kind] += 1
            with self.alive():
                return (
                    self._write(kind, request)
                    if kind in (*WRITES, "PutVariable", "DeleteVariable")
                    else self._ask(kind, request)
                )

    def _ask(self, kind, request):
        if kind == "TaskState":  # The supervisor holds it back until the process has ended.
            self._ending = request.state.value if hasattr(request.state, "value") else request.state
            return None
        if kind == "SucceedTask" and self.step.breaks == "report":
            self.facts.broken = "report"
            raise refusal(exception_type="ReadTimeout")
        if kind == "GetVariable" and self.step.breaks == "lookup":
            self.facts.broken = "lookup"
            raise refusal(exception_type="ReadTimeout")
        try:
            return self._server.answer(self._instance, self._id, request)
        except NotModelled as unknown:
            self._unknown = unknown
            raise refusal(status_code=500) from None

    def _write(self, kind, request):
        carry_out = self._server.admit(self._instance, self._id, request)
        number = self.sent[kind] - 1
        hits = [each for each in self.step.writes if each.kind == kind and 0 <= number - each.first < each.count]
        fate = hits[0].fate if hits else None
        if fate in (None, "doubled", "unanswered"):
            carry_out()
        if fate in ("doubled", "late"):
            self._delayed.append(Delayed(carry_out, kind, hits[0].tries_later, hits[0].requests_later))
        if fate not in (None, "doubled"):
            self.facts.lost_writes = True
            raise refusal(exception_type="ReadTimeout", message="timed out")

    def _land(self, is_due):
        for write in [each for each in self._delayed if is_due(each)]:
            self._delayed.remove(write)
            write.carry_out()
            self._on_late(write.kind)


def current_process():
    """A thread that outlives its try stays with it."""
    return _PROCESS.get(None) or getattr(threading.current_thread(), "model_process", None)


class _Comms:
    def send(self, msg):
        return current_process().send(msg)

    async def asend(self, msg):
        return self.send(msg)


class _Like:
    """A module with some of its names replaced."""

    def __init__(self, module, **replaced):
        vars(self).update(vars(module), **replaced)


class _HastyEvent(threading.Event):
    def wait(self, timeout=None):
        if not timeout or timeout > 0.1:
            return super().wait(timeout)
        if process := current_process():
            process.polls[threading.current_thread()] += 1
        return super().wait(timeout / _HASTE)


def _monotonic():
    return time.monotonic() + _skipped_seconds


def _shortened(nap):
    """A long nap is part of a wait for a deadline, so it moves the clock, and by more than its own length."""
    global _skipped_seconds
    if nap <= 0.1:
        return nap / _HASTE
    _skipped_seconds += 3 * nap
    return 0


_HASTY = {
    time: _Like(time, monotonic=_monotonic, sleep=lambda nap: time.sleep(_shortened(nap))),
    time.monotonic: _monotonic,
    threading: _Like(threading, Event=_HastyEvent),
    asyncio: _Like(asyncio, sleep=lambda nap, *more: asyncio.sleep(_shortened(nap), *more)),
}
"""What the product's modules get in place of what they have imported."""


def _start_thread(start, thread):
    thread.model_process = current_process()
    start(thread)


def _keeping_sigterm(install):
    """The SDK's handler would take a signal that is meant to end the test for a kill of the try."""
    return lambda number, handler: None if number == signal.SIGTERM else install(number, handler)


def _product_modules():
    for layer in ("core", "engine", "inputs", "items", "report", "sdk", "storage", "task"):
        package = importlib.import_module(f"{taskiter_runner.__name__}.{layer}")
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            with suppress(ImportError):  # It is for a provider that is not installed.
                yield importlib.import_module(found.name)


@contextmanager
def as_worker():
    """Meanwhile this process runs tries, quickly and quietly."""
    threads.install()  # It wraps `Thread.start` once and for good, which undoing the patch below must not undo.
    start = partial(_start_thread, threading.Thread.start)
    with ExitStack() as undo:
        for module in _product_modules():
            for real, hasty in _HASTY.items():
                if vars(module).get(real.__name__) is real:
                    undo.enter_context(mock.patch.object(module, real.__name__, hasty))
            for name in [name for name, each in vars(module).items() if type(each).__module__.startswith("structlog")]:
                undo.enter_context(mock.patch.object(module, name, _SILENT))
        gc.freeze()
        undo.callback(gc.unfreeze)
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        for patch in (
            mock.patch.dict(os.environ, _OPTIONS),
            mock.patch.object(task_runner, "SUPERVISOR_COMMS", _Comms(), create=True),
            mock.patch.object(taskiter_comms, "switch_on", lambda *_, **__: None),  # `_Comms` is safe as it is.
            mock.patch.object(threading.Thread, "start", lambda thread: start(thread)),
            mock.patch.object(psutil.Process, "children", lambda *_, **__: []),
            mock.patch.object(GroupSignalDoubt, "applies", lambda _: False),  # The children are those of other tests.
            mock.patch.object(task_runner, "_serialize_rendered_fields", lambda _: {}),  # Only for the UI, and slow.
            mock.patch.object(httpx._urls, "urlparse", cache(httpx._urls.urlparse)),
            mock.patch.object(signal, "signal", _keeping_sigterm(signal.signal)),
            mock.patch.multiple(gc, freeze=lambda: None, unfreeze=lambda: None),
        ):
            undo.enter_context(patch)
        yield
