"""
Opening and closing the resources of one try, in one process.

- One is opened when it is first asked for. After a failure, or once closing has begun, none is.
- A sync one for the task has a thread of its own, and an async one an asyncio task. So it is set up and torn down in
  one place, which no item's timeout or cancellation reaches.
- One for a thread is closed by that thread, unless that is still stuck in an item when everything else is closed.
- After an item has left one of a thread's broken, that thread closes them all before its next step, and opens others.
- They are closed before those that they were made from. After a stop, one that hangs holds the next up only briefly.
"""

from __future__ import annotations

import asyncio
import contextvars
import logging
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, nullcontext
from functools import cached_property, partial
from typing import Any

from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import options
from taskiter_runner.core import thread_life
from taskiter_runner.core.outcome import Flush
from taskiter_runner.core.stop import Stop, Stopped
from taskiter_runner.inputs.calls import Arguments, blame
from taskiter_runner.inputs.fingerprinter import Fingerprinter
from taskiter_runner.inputs.resources import Resource, Supply, aopened, opened
from taskiter_runner.items.flushing import Buffer, Journal
from taskiter_runner.sdk.background import until_done
from taskiter_runner.sdk.masking import describe

log = logging.getLogger("taskiter")


class Resources:
    """Any thread may use it."""

    def __init__(self, context: Any, stop: Stop) -> None:
        self.context = context
        self.stop = stop
        self.variables = contextvars.copy_context()
        self.teardown_error: BaseException | None = None
        self._supplies: list[_Supply] = []
        """Each comes after those that it takes."""
        self._declaring = threading.RLock()
        self._blamed: set[str] = set()
        self._is_closing = self._keeps_outcomes = False

    def __bool__(self) -> bool:
        return bool(self._supplies)

    def flush(self) -> Flush:
        """Say what has become of the work that they held, here and in any worker process."""
        return self.journal.verdict() if self._supplies else "done"

    @cached_property
    def journal(self) -> Journal:
        return Journal()

    def guard_files(self) -> None:
        """Before any is opened, in a try that keeps outcomes: a set-up must not empty what those items wrote."""
        self._keeps_outcomes = True

    def setting_up(self, buffer: Buffer) -> AbstractContextManager[None]:
        return buffer.guarding_files() if self._keeps_outcomes else nullcontext()

    def supply_of(self, resource: Resource[Any]) -> Supply:
        """Render its arguments, and open nothing."""
        with self._declaring:
            for supply in self._supplies:
                if supply.resource.is_same_as(resource):
                    return supply
            try:
                arguments = resource.rendered(self.context)
            except Exception as error:
                blame(error, f"The arguments of {resource.of} could not be rendered")
                raise
            arguments = arguments.with_each(lambda x: self.supply_of(x) if isinstance(x, Resource) else x)
            kind = _OnLoop if resource.of.is_async else _OfThread if resource.of.per == "thread" else _OfTask
            self._supplies.append(supply := kind(self, resource, arguments))
            return supply

    def close_broken(self) -> None:
        """Between the steps of the calling thread."""
        if any(isinstance(each, _OfThread) and each.is_mine_broken for each in self._supplies):
            for supply in self._supplies[::-1]:
                if isinstance(supply, _OfThread):
                    supply.close_mine()

    async def aclose(self) -> None:
        """On the loop, once its items have ended: close the async ones."""
        self._is_closing = True
        for supply in self._supplies[::-1]:
            if isinstance(supply, _OnLoop) and (keeper := supply.release()):
                while (await asyncio.wait([keeper], timeout=patience()))[1] and not self.stop.cause:
                    pass

    def close(self) -> None:
        """Close the sync ones. It may be called again, by a thread that finds the run stopped meanwhile."""
        self._is_closing = True
        begun = []
        for supply in self._supplies[::-1]:
            begun += (closings := supply.closings())
            while futures.wait(closings, patience()).not_done and not (self.stop.cause or supply.may_be_left):
                pass
        if self.stop.cause:
            futures.wait(begun, _left_of(4.5, self.stop))

    def threads(self) -> set[int]:
        """Return those that have yet to close a resource of their own."""
        return {thread for each in self._supplies if isinstance(each, _OfThread) for thread in each.threads()}

    def unclosed(self) -> list[str]:
        return [supply.name for supply in self._supplies if supply.is_open]

    def check_open(self) -> None:
        if self._is_closing or self.stop.cause:
            raise Stopped

    def failed(self, resource: Resource[Any], error: BaseException, *, to: str) -> None:
        """Name it in the error, and once in the log."""
        if isinstance(error, Stopped) or (to == "opened" and isinstance(error, AirflowSkipException)):
            return
        blame(error, note := f"The resource {resource.of.name} could not be {to}")
        if note not in self._blamed:
            self._blamed.add(note)
            log.error("%s: %s", note, describe(error), exc_info=error if to == "closed" else None)

    def failed_to_close(self, resource: Resource[Any], error: BaseException) -> None:
        self.failed(resource, error, to="closed")
        self.teardown_error = self.teardown_error or error


def patience() -> float:
    """How long each stage of closing may hold up the next after a stop. Five such fit before children are killed."""
    return 0.1 * options.kill_grace_seconds()


def _left_of(stages: float, stop: Stop) -> float:
    return max(0, stop.at + stages * patience() - time.monotonic())


class _Supply(Supply):
    may_be_left = False
    """Whether the task may end without waiting for its `closings`."""

    def __init__(self, resources: Resources, resource: Resource[Any], arguments: Arguments) -> None:
        self.resource = resource
        self.name = str(resource.of)
        self._resources = resources
        self._arguments = arguments
        self._journal = resources.journal  # Now, before any worker process is forked.
        self._digest: str | None = None
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<{self.name}, not open yet>"

    def __deepcopy__(self, _: object) -> Supply:
        return self

    def digest(self) -> str:
        if self._digest is None:
            fingerprinter = Fingerprinter("name", on_read=self._resources.stop.check)
            self._digest = fingerprinter.digest((self.resource.of.function, *self._arguments))
        return self._digest

    @property
    def is_open(self) -> bool:
        raise NotImplementedError

    def closings(self) -> list[Future[None]]:
        """Begin to close, as far as any thread can. The futures are done when it is closed."""
        raise NotImplementedError

    def _new_buffers(self) -> list[Buffer]:
        """Once those that it takes are open. Its own comes first."""
        inner = [each for x in self._arguments.values() if isinstance(x, Supply) for each in x.buffers()]
        return [Buffer(self._journal, self.resource.of.buffered, is_shared=self.resource.of.per == "task"), *inner]

    def _open_in(self, stack: ExitStack) -> tuple[Any, list[Buffer]]:
        arguments = self._arguments.with_each(lambda x: x.get() if isinstance(x, Supply) else x)
        try:
            buffer = stack.enter_context((buffers := self._new_buffers())[0])
            with ExitStack() as opening:
                with self._resources.setting_up(buffer):
                    value = opening.enter_context(opened(self.resource.of, arguments, self._resources.context))
                stack.push(opening.pop_all())
            buffer.hold(value)
            stack.callback(buffer.before_teardown)
            return value, buffers
        except BaseException as error:
            self._resources.failed(self.resource, error, to="opened")
            raise


class _Shared(_Supply):
    """One object for the whole process, which its keeper opens, holds and closes."""

    def __init__(self, resources: Resources, resource: Resource[Any], arguments: Arguments) -> None:
        super().__init__(resources, resource, arguments)
        self._opening: Future[Any] | None = None
        self._closing: Future[None] = Future()
        self._value: list[Any] = []
        self._buffers: list[Buffer] = []

    @property
    def is_open(self) -> bool:
        return self._opening is not None and not self._closing.done()

    def get(self) -> Any:
        return self._value[0] if self._value else self._begun().result()

    async def aget(self) -> Any:
        if not self._value:
            await until_done(self._begun())
        return self.get()

    def buffers(self) -> list[Buffer]:
        return self._buffers

    def closings(self) -> list[Future[None]]:
        with self._lock:
            return [] if self._opening is None else [self._closing]

    def _begun(self) -> Future[Any]:
        with self._lock:
            if self._opening is None:
                self._resources.check_open()
                self._start_keeper(opening := Future[Any]())
                self._opening = opening
            return self._opening

    def _start_keeper(self, opening: Future[Any]) -> None:
        raise NotImplementedError

    def _offer(self, opening: Future[Any], value: Any, buffers: list[Buffer]) -> None:
        self._buffers = buffers
        self._value.append(value)
        opening.set_result(value)

    def _end(self, opening: Future[Any], error: BaseException | None) -> None:
        if error is not None and not opening.done():
            opening.set_exception(error)
        elif error is not None:
            self._resources.failed_to_close(self.resource, error)
        self._closing.set_result(None)


class _OfTask(_Shared):
    def __init__(self, resources: Resources, resource: Resource[Any], arguments: Arguments) -> None:
        super().__init__(resources, resource, arguments)
        self._released = threading.Event()

    def closings(self) -> list[Future[None]]:
        self._released.set()
        return super().closings()

    def _start_keeper(self, opening: Future[Any]) -> None:
        _start_thread(self._resources.variables.copy(), lambda: self._keep(opening))

    def _keep(self, opening: Future[Any]) -> None:
        try:
            with ExitStack() as stack:
                self._offer(opening, *self._open_in(stack))
                self._released.wait()
        except BaseException as error:
            self._end(opening, error)
        else:
            self._end(opening, None)


class _OnLoop(_Shared):
    _keeper: asyncio.Task[None] | None = None
    _released: asyncio.Event

    def release(self) -> asyncio.Task[None] | None:
        if self._keeper is not None:
            self._released.set()
            if not self._value:
                self._keeper.cancel()
        return self._keeper

    def _start_keeper(self, opening: Future[Any]) -> None:
        self._released = asyncio.Event()
        self._keeper = asyncio.create_task(self._keep(opening), context=self._resources.variables.copy())

    async def _keep(self, opening: Future[Any]) -> None:
        resources = self._resources
        try:
            inner = {id(x): await x.aget() for x in self._arguments.values() if isinstance(x, Supply)}
            arguments = self._arguments.with_each(lambda x: inner.get(id(x), x))
        except BaseException as error:
            return self._end(opening, error)
        try:
            with (buffers := self._new_buffers())[0] as buffer:
                async with AsyncExitStack() as stack:
                    with resources.setting_up(buffer):
                        value = await stack.enter_async_context(aopened(self.resource.of, arguments, resources.context))
                    buffer.hold(value)
                    self._offer(opening, value, buffers)
                    await self._released.wait()
                    buffer.before_teardown()
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and self._released.is_set():
                return self._end(opening, None if self._value else Stopped())
            if not self._value:
                resources.failed(self.resource, error, to="opened")
            elif not self._released.is_set():  # As when a task of its own task group has failed.
                resources.failed(self.resource, error, to="kept open")
                resources.stop.set(error)
                return self._end(opening, None)
            self._end(opening, error)
        else:
            self._end(opening, None)


class _OfThread(_Supply):
    may_be_left = True

    def __init__(self, resources: Resources, resource: Resource[Any], arguments: Arguments) -> None:
        super().__init__(resources, resource, arguments)
        self._own = threading.local()
        self._unclaimed: dict[Future[None], tuple[Callable[[], None], Buffer]] = {}
        """For each that is open, what closes it. Whoever takes that out calls it."""
        self._open: dict[Future[None], int] = {}
        """For each, its thread."""

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    def get(self) -> Any:
        try:
            return self._own.value
        except AttributeError:
            pass
        stack, variables, closing = ExitStack(), self._resources.variables.copy(), Future[None]()
        self._open[closing] = threading.get_ident()  # First, so that a stop waits for one that is being opened.
        try:
            self._resources.check_open()
            value, self._own.buffers = variables.run(self._open_in, stack)
            self._own.value = value
        except BaseException:
            del self._open[closing]
            closing.set_result(None)
            raise
        self._unclaimed[closing] = partial(variables.run, stack.close), self._own.buffers[0]
        if not hasattr(self._own, "closing"):
            thread_life.close_with_thread(self.close_mine)
        self._own.closing = closing
        return value

    @property
    def is_mine_broken(self) -> bool:
        return hasattr(self._own, "value") and self._own.buffers[0].is_broken

    def close_mine(self) -> None:
        if hasattr(self._own, "value"):
            del self._own.value
            self._close(self._own.closing, self._resources.failed_to_close)

    def buffers(self) -> list[Buffer]:
        return self._own.buffers  # type: ignore[no-any-return]

    def threads(self) -> list[int]:
        return list(self._open.values())

    def closings(self) -> list[Future[None]]:
        if (stop := self._resources.stop).cause:
            futures.wait(list(self._open), _left_of(3, stop))
        for closing, (_, buffer) in list(self._unclaimed.items()):
            buffer.excuse()
            log.warning("A thread is still busy, so its %s is closed from another", self.resource.of.name)
            _start_thread(contextvars.Context(), partial(self._close, closing, self._only_log))
        return list(self._open)

    def _only_log(self, resource: Resource[Any], error: BaseException) -> None:
        """It may well refuse a thread that is not its own."""
        self._resources.failed(resource, error, to="closed")

    def _close(self, closing: Future[None], on_error: Callable[[Resource[Any], BaseException], None]) -> None:
        if (claimed := self._unclaimed.pop(closing, None)) is None:
            return
        try:
            claimed[0]()
        except BaseException as error:
            on_error(self.resource, error)
        del self._open[closing]
        closing.set_result(None)


def _start_thread(variables: contextvars.Context, work: Callable[[], None]) -> None:
    threading.Thread(target=variables.run, args=(work,), name="taskiter-resource", daemon=True).start()
