"""One try of one task under a real supervisor, struck or not, from its start until its processes have gone."""

from __future__ import annotations

import json
import math
import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from taskiter_conformance.chaos.journal import Journal
from taskiter_conformance.chaos.late import LateWrites
from taskiter_conformance.chaos.order import Order
from taskiter_conformance.chaos.plan import API_FAULTS, Plan, Strike
from taskiter_conformance.chaos.rig import Rig
from taskiter_conformance.chaos.saboteur import Saboteur
from taskiter_conformance.protocol.probe import leave_mark
from taskiter_conformance.proxy import Fault

_PATIENCE_SECONDS = 300  # Megabytes of checkpoint take minutes in writes that are both small and late.
_SIGNALS = {
    "sigterm-task": signal.SIGTERM,
    "sigkill-task": signal.SIGKILL,
    "sigterm-supervisor": signal.SIGTERM,
    "sigkill-supervisor": signal.SIGKILL,
    "timeout": signal.SIGALRM,  # What the timer of execution_timeout sends, here at a chosen moment.
}


class Broken(Exception):
    """An invariant does not hold."""


class Try:
    """
    Once `run` has returned, its attributes say what happened. Times are on the monotonic clock.

    :param remaining: The items that are yet to finish, in their order, among which the strike's moment is placed.
    """

    def __init__(self, rig: Rig, plan: Plan, strike: Strike | None, remaining: list[int]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="try-", dir=rig.stack.home))
        self.plan = plan
        self.strike = strike
        self.journal = Journal(self.folder)
        before = int(len(remaining) * strike.progress) if strike else 0
        self.held = remaining[before] if strike and strike.moment == "mid-item" and remaining else None
        self.saboteur = Saboteur(strike, self.journal, before)
        self.number = 0
        self.authorization = ""
        self.last_seen_alive = 0.0
        self.starved = 0.0
        """After it was told to stop, the longest that one of the task's threads was ready and got no CPU."""
        self.left: list[str] = []
        self._rig = rig
        self._signalled_at = math.inf
        self._waited_before: dict[str, float] = {}
        self._family: set[psutil.Process] = set()
        self._task: psutil.Process | None = None
        self._deadline = time.monotonic() + _PATIENCE_SECONDS

    @property
    def was_struck(self) -> bool:
        return self.saboteur.reached.is_set()

    @property
    def stopped_at(self) -> float:
        """When the task was told to end. Infinite if it never was."""
        return min([self._signalled_at, *(entry.at for entry in self.journal("sigterm"))])

    def run(self, workload: str, broken: list[int], steer: Callable[[Try], None], late: LateWrites | None) -> None:
        """``steer`` does what the strike needs done through REST."""
        with self._rig.proxy() as proxy:
            proxy.add(Fault(edit=late.after if late else None))
            proxy.add(Fault(answer=self.saboteur.before, edit=self.saboteur.after))
            self.number = json.loads(workload)["ti"]["try_number"]
            order = Order(proxy.url, workload, self.plan, self.strike is not None, self.held, broken, self.number)
            leave_mark(self.folder, "order", msgspec.json.encode(order).decode())
            self._rig.start_supervisor(self.folder, object_storage=self.plan.object_storage)
            try:
                self._wait((self.folder / "supervisor").exists, "the supervisor to start")
                self._supervisor = psutil.Process(int((self.folder / "supervisor").read_text()))
                self._family.add(self._supervisor)
                self._wait(lambda: self._has_reached_moment() or not _is_alive(self._supervisor), "the try to end")
                if self.strike and self.was_struck and self.strike.fault not in API_FAULTS:
                    self._stop(self.strike, steer)
                self._release()
                self._wait(lambda: not (_is_alive(self._supervisor) or _is_alive(self._task)), "the try to end")
                self._find_left()
                self._wait(lambda: not self.saboteur.unanswered, "the last requests")
                self.authorization = proxy.exchanges()[-1].headers["authorization"]
            finally:
                self._release()
                for process in self._family:
                    with suppress(psutil.Error):
                        process.kill()

    def _has_reached_moment(self) -> bool:
        if self._task is None and (parses := self.journal("task")):
            with suppress(psutil.NoSuchProcess):
                self._task = psutil.Process(parses[0].pid)
                self._family.add(self._task)
        if self._task and self.journal("held"):
            self.saboteur.reach()
        return self._task is not None and self.was_struck

    def _stop(self, strike: Strike, steer: Callable[[Try], None]) -> None:
        assert self._task
        self._family.update(self._task.children(recursive=True))
        if strike.fault in _SIGNALS:
            (self._supervisor if strike.fault.endswith("supervisor") else self._task).send_signal(
                _SIGNALS[strike.fault]
            )
            if strike.fault != "sigterm-supervisor":
                self._signalled_at = time.monotonic()
        else:
            steer(self)
        if strike.stops:
            self._wait(lambda: self.stopped_at < math.inf or not _is_alive(self._task), "the signal to reach the task")
            if strike.hangs or strike.moment == "mid-item":
                self._wait(lambda: not _is_alive(self._task), "the stopped task to end")

    def _release(self) -> None:
        (self.folder / "released").touch()
        self.saboteur.released.set()

    def _wait(self, check: Callable[[], object], what: str) -> None:
        while not check():
            if (now := time.monotonic()) > self._deadline:
                raise Broken(f"hung: waited {_PATIENCE_SECONDS} s for {what}")
            if self._task and self.was_struck and self.stopped_at < now and _is_alive(self._task):
                self.last_seen_alive = now
                for thread, waited in _waits_for_a_cpu(self._task).items():
                    self.starved = max(self.starved, waited - self._waited_before.setdefault(thread, waited))
            time.sleep(0.04)

    def _find_left(self) -> None:
        suspects = set(self._family)
        for pid in {entry.pid for entry in self.journal("start")}:
            with suppress(psutil.NoSuchProcess):
                suspects.add(psutil.Process(pid))
        if self.strike and self.strike.fault == "sigkill-task":  # Then nothing can end what an item itself started.
            own = {int(entry.detail) for entry in self.journal("child")}
            suspects = {process for process in suspects if process.pid not in own}
        until = time.monotonic() + 3  # A killed process takes a moment to go.
        while (left := list(filter(_is_alive, suspects))) and time.monotonic() < until:
            time.sleep(0.05)
        self.left = [str(process) for process in left]


def _is_alive(process: psutil.Process | None) -> bool:
    try:
        return process is not None and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _waits_for_a_cpu(process: psutil.Process) -> dict[str, float]:
    """Return the seconds that Linux says each thread has spent on a run queue."""
    waits = {}
    with suppress(OSError):
        for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
            waits[path.parent.name] = int(path.read_text().split()[1]) / 1e9
    return waits
