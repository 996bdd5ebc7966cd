"""Running a source inside its task: a sync one on the thread that reads the input, an async one on the items' loop."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import AsyncExitStack, ExitStack, aclosing, closing, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException, AirflowTaskTimeout

from taskiter_runner.core import thread_life
from taskiter_runner.core.ambient import turns
from taskiter_runner.core.extent import MOST_ITEMS
from taskiter_runner.core.stop import Stop, Stopped
from taskiter_runner.inputs.blocks import CutShort
from taskiter_runner.inputs.calls import Arguments, blame
from taskiter_runner.inputs.resources import Resource, Supply
from taskiter_runner.inputs.snapshots import Snapshots
from taskiter_runner.inputs.sources import Mapped, Source
from taskiter_runner.sdk.masking import describe

log = logging.getLogger("taskiter")

_VALUES_PER_CREDIT = 64
"""An async source may be twice this far ahead of that thread."""


class _Plan(NamedTuple):
    """A source with its arguments rendered. In place of a source among them is a plan, and of a resource a supply."""

    source: Source[Any]
    arguments: Arguments
    inner: list[_Plan | Supply]


class _End(NamedTuple):
    error: BaseException | None


class SourceReader:
    """
    One run of one source. `values` and `close` are for the thread that reads the input, and `aclose` for the loop.

    :param most: How many values it may give.
    """

    def __init__(self, source: Source[Any], *, most: int) -> None:
        self.name = f"The source {source.of.name}"
        self.closed = threading.Event()
        """Clear for as long as the source's code may have something open."""
        self.closed.set()
        self.thread: int | None = None
        """The one that runs it, while a sync source is open."""
        self._source = source
        self._most = most
        self._count = 0
        self._generator: Any = None
        self._values: Generator[Any] | None = None
        self._pump: asyncio.Task[None] | None = None
        self._is_unwanted = False

    def connect(
        self, context: Any, stop: Stop, supply_of: Callable[[Resource[Any]], Supply], loop: asyncio.AbstractEventLoop
    ) -> None:
        self._context, self._stop, self._supply_of, self._loop = context, stop, supply_of, loop

    def values(self) -> Iterator[Mapped]:
        """Raises `CutShort` if the source fails."""
        source, snapshots = self._source, Snapshots(f".map() of {self._source.of}")
        self.closed.clear()
        try:
            self._stop.check()
            plan = self._planned(source)
            self._values = self._from_loop(plan) if source.of.is_async else self._from_thread(plan)
            for value in self._values:
                if self._count == self._most:
                    raise AirflowFailException(
                        f"{source.of} gives more than {MOST_ITEMS:,} items, the limit for one task. "
                        "See that it ends, or have it yield lists"
                    )
                self._count += 1
                yield _mapped(source, value, snapshots) if source.callables else (value, None)
        except (Stopped, GeneratorExit):
            raise
        except BaseException as error:
            if self._is_unwanted or self._stop.cause:  # It may have been interrupted.
                raise Stopped from None
            if not isinstance(error, AirflowSkipException):
                blame(error, note := f"{self.name} failed after {self._given}")
                log.error("%s: %s", note, describe(error))
            raise CutShort from error

    def close(self) -> None:
        try:
            if self._values is not None:
                self._values.close()
        except (Exception, AirflowTaskTimeout):  # The latter, if it was interrupted.
            log.exception("Closing %s failed", self._source.of)
        finally:
            thread_life.close_mine()
            self.thread = None
            self.closed.set()

    async def aclose(self, patience: float) -> None:
        self._is_unwanted = True
        if self._pump is not None:
            self._pump.cancel()
            await asyncio.wait([self._pump], timeout=patience)

    def whereabouts(self) -> str | None:
        """For any thread: say how far it is, unless it has ended."""
        generator = self._generator
        if not (frame := getattr(generator, "gi_frame", None) or getattr(generator, "ag_frame", None)):
            return None
        place = f"line {frame.f_lineno} of {frame.f_code.co_filename}"
        return f"{self.name} had given {self._given} and had not ended; it was at {place}"

    @property
    def _given(self) -> str:
        return f"{self._count:,} value{'' if self._count == 1 else 's'}"

    def _planned(self, source: Source[Any]) -> _Plan:
        inner: list[_Plan | Supply] = []

        def planned(value: Any) -> Any:
            if not isinstance(value, Source | Resource):
                return value
            inner.append(self._planned(value) if isinstance(value, Source) else self._supply_of(value))
            return inner[-1]

        return _Plan(source, source.rendered(self._context).with_each(planned), inner)

    def _started(self, plan: _Plan, inner: dict[int, Any]) -> Any:
        return plan.source.of.start(plan.arguments.with_each(lambda x: inner.get(id(x), x)), self._context)

    # -- A sync source

    def _from_thread(self, plan: _Plan) -> Generator[Any]:
        self.thread = threading.get_ident()
        with ExitStack() as stack:
            self._generator = self._opened(plan, stack)
            values = stack.enter_context(closing(turns.of_source(self._generator)))
            yield from map(Snapshots(plan.source.of).of, values)

    def _opened(self, plan: _Plan, stack: ExitStack) -> Any:
        inner = {
            id(each): map(each.source.mapped, self._opened(each, stack)) if isinstance(each, _Plan) else each.get()
            for each in plan.inner
        }
        stack.push(partial(_look_for_rollback, plan))
        return stack.enter_context(closing(self._started(plan, inner)))

    # -- An async source

    def _from_loop(self, plan: _Plan) -> Generator[Any]:
        arrived: SimpleQueue[Any] = SimpleQueue()
        credits, variables = asyncio.Semaphore(1), contextvars.copy_context()

        def start() -> None:
            if not self._is_unwanted:
                self._pump = self._loop.create_task(self._hand_over(plan, arrived, credits), context=variables)

        self._call_on_loop(start)
        while True:
            for _ in range(_VALUES_PER_CREDIT):
                if type(value := self._next_of(arrived)) is _End:
                    if value.error is not None:
                        raise value.error
                    return
                yield value
            self._call_on_loop(credits.release)

    def _next_of(self, arrived: SimpleQueue[Any]) -> Any:
        while not self._is_unwanted:
            try:
                return arrived.get(timeout=0.05)
            except Empty:
                self._stop.check()
        raise Stopped

    def _call_on_loop(self, function: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(function)

    async def _hand_over(self, plan: _Plan, arrived: SimpleQueue[Any], credits: asyncio.Semaphore) -> None:
        count, snapshot = 0, Snapshots(plan.source.of).of
        try:
            async with AsyncExitStack() as stack:
                self._generator = await self._aopened(plan, stack)
                async for value in await stack.enter_async_context(aclosing(turns.of_async_source(self._generator))):
                    arrived.put(snapshot(value))
                    if not (count := count + 1) % _VALUES_PER_CREDIT:
                        await credits.acquire()
                    if self._is_unwanted:  # It has swallowed its cancellation.
                        return
            arrived.put(_End(None))
        except BaseException as error:
            if not self._is_unwanted:
                arrived.put(_End(error))
            elif isinstance(error, Exception):
                log.exception("Closing %s failed", self._source.of)

    async def _aopened(self, plan: _Plan, stack: AsyncExitStack) -> Any:
        inner = {}
        for each in plan.inner:
            if isinstance(each, _Plan):
                values = _amapped(each.source, await self._aopened(each, stack))
                inner[id(each)] = await stack.enter_async_context(aclosing(values))
            else:
                inner[id(each)] = await each.aget()
        stack.push(partial(_look_for_rollback, plan))
        return await stack.enter_async_context(aclosing(self._started(plan, inner)))


def _look_for_rollback(plan: _Plan, _kind: object, error: BaseException | None, _traceback: object) -> None:
    """A source that raises or is closed early may roll back a transaction that it shares with the items."""
    for supply in plan.inner if error else ():
        for buffer in () if isinstance(supply, _Plan) else supply.buffers():
            buffer.look(error)


def _mapped(source: Source[Any], value: Any, snapshots: Snapshots) -> Mapped:
    try:
        return snapshots.of(turns.in_turn(source.mapped, value)), None
    except Stopped:
        raise
    except BaseException as error:
        return None, error


async def _amapped(source: Source[Any], values: AsyncGenerator[Any]) -> AsyncGenerator[Any]:
    async for value in values:
        yield source.mapped(value)
