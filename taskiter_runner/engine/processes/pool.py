"""The workers, as the task sees them."""

from __future__ import annotations

import pickle
import signal
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import psutil

from taskiter_runner import options
from taskiter_runner.engine.children import kill_all
from taskiter_runner.engine.processes.server import ForkServer, WorkerPipes
from taskiter_runner.engine.processes.worker import CLOSE, EQUIP, WorkerReply
from taskiter_runner.engine.threads import in_own_thread
from taskiter_runner.inputs.calls import blame
from taskiter_runner.items.builder import Builder
from taskiter_runner.sdk import forked
from taskiter_runner.sdk.isolation.sharing import SharedValueChanged

_SECONDS_TO_DIE = 1


class WorkerDied(RuntimeError):
    """The process that ran an item ended before the item did."""


class WorkerProcess:
    """One thread at a time may `send` and `receive`, and any may `kill`."""

    def __init__(self, pid: int, pipes: WorkerPipes) -> None:
        self._pid = pid
        self._pipes = pipes

    @property
    def has_ended(self) -> bool:
        return self._pipes.control.poll()

    def wait_until_up(self) -> None:
        """Raises its reason if it refuses to serve. If it ends instead, `send` will say so."""
        refusal = b""
        with suppress(EOFError, OSError):
            refusal = self._pipes.work.recv_bytes()
        if refusal:
            raise pickle.loads(refusal).unpack()

    def send(self, request: bytes) -> bool:
        """False if the process has ended."""
        try:
            self._pipes.work.send_bytes(request)
        except OSError:
            return False
        return True

    def receive(self) -> WorkerReply:
        with suppress(EOFError, OSError):
            return WorkerReply(*pickle.loads(self._pipes.work.recv_bytes()))
        raise self.death()

    def death(self) -> WorkerDied:
        """Only for a process that has ended."""
        try:
            code = self._pipes.control.recv()
        except (EOFError, OSError):
            return WorkerDied("the worker process ended")
        if code >= 0:
            return WorkerDied(f"the worker process exited with code {code}")
        hint = "; if it ran out of memory, lower task_concurrency" if code == -signal.SIGKILL else ""
        return WorkerDied(f"the worker process was ended by signal {-code} ({signal.strsignal(-code)}){hint}")

    def kill(self, patience: float) -> None:
        """Give it so long for ``on_kill()`` and for cancelling its coroutine, then end it and all that it started."""
        control = self._pipes.control
        family = self._family()  # Now, since its children will be orphans.
        with suppress(OSError):
            control.send_bytes(b"")
        control.poll(patience)
        kill_all(family | self._family())
        control.poll(_SECONDS_TO_DIE)

    def _family(self) -> set[psutil.Process]:
        with suppress(psutil.Error):
            if not self._pipes.control.poll():  # Otherwise the pid may be another's by now.
                process = psutil.Process(self._pid)
                return {process, *process.children(recursive=True)}
        return set()


class Pool:
    """It starts a worker whenever none is idle, so the slots bound their number. Any thread may use it."""

    def __init__(self, builders: Sequence[Builder], server: ForkServer) -> None:
        """:param builders: Those of the steps that run in it."""
        self._stop = builders[0].parent.stop
        self._resource_names = " and ".join(
            dict.fromkeys(each.name for builder in builders for each in builder.supplies)
        )
        self._server = server
        self._idle: deque[WorkerProcess] = deque()
        self._equipped: set[WorkerProcess] = set()
        self._equipping = threading.Lock()
        self._changed: str | None = None
        self._is_closed = False
        self._watcher = self._stop.thread("fork-server", self._watch_server)

    def take(self) -> WorkerProcess:
        with suppress(IndexError):
            return self._idle.pop()
        return self.start()

    def start(self) -> WorkerProcess:
        try:
            process = WorkerProcess(*self._server.start_worker())
        except (EOFError, OSError) as error:
            raise RuntimeError(f"a worker process can't be started ({error!r}); lower task_concurrency") from error
        process.wait_until_up()
        return process

    def equip(self, process: WorkerProcess) -> None:
        """Have it open the resources, unless it has. Raises what one of them does."""
        if process in self._equipped:
            return
        with self._equipping:
            self._stop.check()
            self._equipped = {process, *(each for each in self._equipped if not each.has_ended)}
        try:
            if process.send(EQUIP) and (error := self.reply_of(process).error):
                raise error.unpack()
        except WorkerDied as death:
            blame(death, f"It was opening {self._resource_names}")
            raise

    def give_back(self, process: WorkerProcess) -> None:
        self._idle.append(process)

    def reply_of(self, process: WorkerProcess) -> WorkerReply:
        reply = process.receive()
        forked.mask_here(reply.secrets)
        self._changed = self._changed or reply.changed
        if reply.refusal:
            self._stop.set(SharedValueChanged(reply.refusal))
        return reply

    def check_shared_values(self) -> None:
        """Raise if a worker has found one changed."""
        if self._changed:
            raise SharedValueChanged(self._changed)

    def cancel(self) -> list[Future[None]]:
        """For after a stop: let each worker that has resources close them, whether or not it is running an item."""
        with self._equipping:
            return [in_own_thread(partial(each.kill, options.kill_grace_seconds() / 2)) for each in self._equipped]

    def close(self) -> BaseException | None:
        """For when no item is running. Return the error of a resource that could not be closed."""
        errors: list[BaseException] = []
        for process in [each for each in {*self._idle, *self._equipped} if not each.has_ended and each.send(CLOSE)]:
            try:
                if error := self.reply_of(process).error:
                    errors.append(error.unpack())
            except WorkerDied as death:
                if process in self._equipped:
                    blame(death, f"It was closing {self._resource_names}")
                    errors.append(death)
        self._is_closed = True
        self._server.close()
        self._watcher.join()
        self._idle.clear()
        self._equipped = set()
        return errors[0] if errors else None

    def _watch_server(self) -> None:
        self._server.wait()
        if not self._is_closed:
            raise RuntimeError("the process that starts the worker processes has died")
