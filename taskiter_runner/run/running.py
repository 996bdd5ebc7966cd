"""The indexed tasks that are running, and calling their ``on_kill()``."""

from __future__ import annotations

import contextvars
import logging
import threading
from concurrent.futures import Future

from taskiter_runner.indexed.current import CURRENT
from taskiter_runner.indexed.task import IndexedTask

log = logging.getLogger("taskiter")


class Running(set[IndexedTask]):
    """Any thread may call any method. Removing a task is what gives the right to kill it, so none is killed twice."""

    def kill_all(self) -> list[Future[None]]:
        """For after the stop flag is set, when a task that has not started never will."""
        return [killing for task in list(self) if task.started and (killing := self.kill(task))]

    def kill(self, task: IndexedTask) -> Future[None] | None:
        """Each call gets a thread of its own, as any of them may hang."""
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
                task.on_kill()
            except BaseException:
                log.exception("on_kill() of %s failed", task.name)
            done.set_result(None)

        threading.Thread(target=contextvars.copy_context().run, args=(kill,), name="taskiter-kill", daemon=True).start()
        return done
