"""The suite's side of a case: one task, its supervisor, and the proxy between that and the API server."""

from __future__ import annotations

import json
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

from taskiter_conformance.protocol.checks import Failure, Pairing, expect, expect_equal
from taskiter_conformance.protocol.probe import leave_mark
from taskiter_conformance.proxy import Fault, Proxy
from taskiter_conformance.stack import Run, StackError

T = TypeVar("T")

HELD = "GET */variables/held"
HEARTBEAT = "PUT */heartbeat"
_START_SECONDS = 180


class Job:
    """For one thread. Once the task's body has begun, all waiting together may take ``patience`` seconds."""

    def __init__(
        self,
        body: dict[str, object],
        pairing: Pairing,
        patience: float,
        run: Run,
        proxy: Proxy,
        folder: Path,
        worker: subprocess.Popen[bytes],
    ) -> None:
        self._body = body
        self.pairing = pairing
        self.run = run
        self.proxy = proxy
        self._patience = patience
        self._folder = folder
        self._worker = worker
        self._processes: list[psutil.Process] = []
        self._began: float | None = None
        self._deadline = 0.0

    @property
    def seconds(self) -> float:
        """The time since the task's body began."""
        return time.monotonic() - self._began if self._began else 0

    def start(self) -> None:
        order = {
            **self._body,
            "pairing": self.pairing,
            "api_url": self.proxy.url,
            "workload": self.run.workload("probe"),
        }
        leave_mark(self._folder, "order", json.dumps(order))
        self._deadline = time.monotonic() + _START_SECONDS
        assert self._worker.stdin
        with suppress(BrokenPipeError):  # The wait below reports it.
            self._worker.stdin.write(f"{self._folder}\n".encode())
        self.supervisor_pid = self.adopt(int(self.wait_for("supervisor")))
        self.task_pid = self.adopt(int(self.wait_for("started")))
        self._began = time.monotonic()
        self._deadline = self._began + self._patience

    def adopt(self, pid: int) -> int:
        """Have a process and its descendants killed when the job ends."""
        with suppress(psutil.NoSuchProcess):
            self._processes.append(psutil.Process(pid))
        return pid

    def hold(self, route: str = HELD, times: int | None = None) -> tuple[threading.Event, threading.Event]:
        """Stall requests. Return the event that says one has arrived, and the one that lets them go."""
        release = threading.Event()
        return self.proxy.add(Fault(route, hold=release, times=times)).hit, release

    def mark(self, name: str) -> None:
        leave_mark(self._folder, name)

    def wait_for(self, mark: str) -> str:
        """Wait for a mark that the task leaves, and return its text."""
        self.wait_until((self._folder / mark).exists, f"the task to get to '{mark}'")
        return (self._folder / mark).read_text()

    def wait_until(self, check: Callable[[], T | None], what: str) -> T:
        while True:
            ended = (self._folder / "ended").exists()
            with suppress(FileNotFoundError):
                raise Failure((self._folder / "failure").read_text())
            if value := check():
                return value
            if self._worker.poll() is not None:
                raise StackError(f"a worker has ended:\n{self.run.stack.output('worker')[-4000:]}")
            expect(not ended, f"the supervisor ended without waiting for {what}")
            expect(time.monotonic() < self._deadline, f"hung: waited {self.seconds:.0f} s for {what}")
            time.sleep(0.02)

    def expect_end(self, state: str) -> None:
        """Wait for the supervisor to end, cleanly, and to leave the task in this state."""
        self.wait_until((self._folder / "ended").exists, "the task and its supervisor to end")
        ended = json.loads((self._folder / "ended").read_text())
        expect(not ended["error"], f"the supervisor crashed: {ended['error']}")
        expect(not ended["threads"], f"the supervisor was left with threads: {ended['threads']}")
        expect(not ended["connections"], f"the supervisor was left with {ended['connections']} connections")
        expect_equal(self.run.states["probe"], state, "the task's state")

    def log(self) -> str:
        return self.run.log("probe")

    def kill(self) -> None:
        for process in list(self._processes):
            with suppress(psutil.Error):
                self._processes += process.children(recursive=True)
        for process in self._processes:
            with suppress(psutil.Error):
                process.kill()
