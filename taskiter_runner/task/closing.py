"""The lifetime of a try's source and resources: what ends them, and in which order."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from taskiter_runner import options
from taskiter_runner.core.outcome import Flush
from taskiter_runner.engine.interrupts import interrupt
from taskiter_runner.engine.processes.pool import Pool
from taskiter_runner.engine.threads import in_own_thread
from taskiter_runner.inputs.calls import blame
from taskiter_runner.items.parent import Parent
from taskiter_runner.items.resources import patience
from taskiter_runner.task import watch

if TYPE_CHECKING:
    from taskiter_runner.inputs.reader import SourceReader

log = logging.getLogger("taskiter")


class WorkLost(RuntimeError):
    pass


class Closing:
    """The items end first, then the source, and then the resources, which both may use."""

    def __init__(self, parent: Parent, reader: SourceReader | None, pool: Pool | None) -> None:
        self._pool = pool
        self._parent = parent
        self._resources = parent.resources
        self._reader = reader
        self._after_stop: Future[list[Future[None]]] = Future()

    @asynccontextmanager
    async def on_loop(self) -> AsyncIterator[None]:
        """To be held while items run."""
        if self._reader:
            parent = self._parent
            self._reader.connect(parent.context, parent.stop, self._resources.supply_of, asyncio.get_running_loop())
        try:
            yield
        finally:
            if self._reader:
                await self._reader.aclose(self._source_patience())
            await self._resources.aclose()

    def close_source(self) -> None:
        """For the thread that reads the input."""
        if self._reader:
            self._reader.close()

    def after_items(self) -> BaseException | None:
        """Close what the loop and the threads have not, and return the error of a teardown that failed."""
        of_worker = self._pool.close() if self._pool else None
        self._close_own()
        if (error := of_worker or self._resources.teardown_error) or self._resources.flush() == "done":
            return error
        return WorkLost(
            f"a resource of {self._parent.name} may have lost the work of finished items: its teardown failed or was "
            "skipped, or its transaction was aborted or rolled back after an item had failed. A retry runs those items "
            "again. Commit in each item; or if it holds no work of theirs, use @resource(buffered=False)"
        )

    def after_stop(self, end_items: Callable[[], list[Future[None]]]) -> list[Future[None]]:
        """For the main thread. Nothing here waits; the futures are done when the items have ended and all is closed."""
        stop = self._parent.stop
        if self._reader and stop.cause and watch.was_told_to(stop) and (note := self._reader.whereabouts()):
            blame(stop.cause, note)  # A source that blocks, or never ends, is the likely reason for a timeout.
            log.warning("%s", note)
        ending = end_items()
        if not (self._reader or self._resources):
            return ending

        def close() -> None:
            if self._resources:
                futures.wait(ending, patience())
            for thread in self._resources.threads():
                interrupt(thread, lambda thread=thread: thread in self._resources.threads())  # type: ignore[misc]
            self._close_own()

        self._after_stop.set_result(closings := [in_own_thread(close), *(self._pool.cancel() if self._pool else ())])
        return [*ending, *closings]

    def flush_after_stop(self) -> Flush:
        """For another thread than `after_stop`. It waits for the teardowns, for as long as they are given."""
        if self._resources:
            futures.wait(self._after_stop.result(), watch.time_left(self._parent.stop, 0.52))
        return self._resources.flush()

    def _close_own(self) -> None:
        if (reader := self._reader) and not reader.closed.wait(self._source_patience()):
            interrupt(reader.thread, lambda: reader.thread is not None)
            if not reader.closed.wait(patience()):
                log.warning("%s is blocked, so it is left unclosed", reader.name)
        self._resources.close()
        if unclosed := self._resources.unclosed():
            log.warning("The task ends without waiting any longer for %s to close", " and ".join(unclosed))

    def _source_patience(self) -> float:
        return patience() if self._parent.stop.cause else options.kill_grace_seconds()
