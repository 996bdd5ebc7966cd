"""The indexed tasks that are running, and calling their ``on_kill()``."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import threading
from concurrent.futures import Future

from taskiter_runner.indexed.current import CURRENT
from taskiter_runner.indexed.task import IndexedTask
from taskiter_runner.run.threads import Threads

log = logging.getLogger("taskiter")

_SECONDS_TO_END = 1
"""How long a timed-out thread has, after its on_kill() is called, before it is abandoned."""


class Running(set[IndexedTask]):
    """Any thread may call any method. Removing a task is what gives the right to kill it, so none is killed twice."""

    def kill_all(self) -> list[Future[None]]:
        """Each call gets a thread of its own, as any of them may hang."""
        return [killing for task in list(self) if (killing := self._kill(task))]

    async def time_out(self, task: IndexedTask, threads: Threads, *, most_abandoned: int) -> None:
        """End an attempt whose coroutine has been cancelled."""
        step = task.in_thread
        if step is not None and step.cancelled() and not task.started:
            return
        ending = [each for each in (self._kill(task), step) if each and not each.done()]
        if ending:
            await asyncio.wait([asyncio.wrap_future(each) for each in ending], timeout=_SECONDS_TO_END)
        for future in ending:
            if not future.done():
                threads.abandon(future)
        if threads.abandoned > most_abandoned:
            raise RuntimeError(
                f"{threads.abandoned} threads are still busy with items that timed out, and the limit is "
                f'{most_abandoned}; give the blocking call a timeout of its own, or use ItemPolicy(run_in="process")'
            )

    def _kill(self, task: IndexedTask) -> Future[None] | None:
        try:
            self.remove(task)
        except KeyError:
            return None
        if not task.has_on_kill:
            return None
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()

        def kill() -> None:
            CURRENT.set(task)
            try:
                task.operator.on_kill()
            except BaseException:
                log.exception("on_kill() of %s failed", task.name)
            done.set_result(None)

        threading.Thread(target=contextvars.copy_context().run, args=(kill,), name="taskiter-kill", daemon=True).start()
        return done
