"""The fork server: a process with one thread. It starts workers, reports their end and ends them with the task."""

from __future__ import annotations

import gc
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NamedTuple

from taskiter_comms import child_address
from taskiter_runner.engine.children import descendants, kill_all
from taskiter_runner.engine.forks import flush_output, leave, leave_as_a_program
from taskiter_runner.sdk import execution

_POLL_SECONDS = 0.02
_HARMLESS_THREADS = ("taskiter-channel", "taskiter-relay", "taskiter-requests")
_FRESH_START = """
import os, pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
sys.stdout.reconfigure(line_buffering=True)
import taskiter_comms
taskiter_comms.connect_child(pickle.load(sys.stdin.buffer))
del os.environ["PYTHON_OPERATORS_VIRTUAL_ENV_MODE"]
pickle.load(sys.stdin.buffer)()
"""


class WorkerPipes(NamedTuple):
    """One end of the two connections to a worker. Both end when it does."""

    work: Connection
    control: Connection
    """The server sends the worker's pid, or why there is none, and later its exit code. The task sends a kill."""


Work = Callable[[WorkerPipes], None]


class ForkServer:
    """Any thread may use it, once it is made."""

    def __init__(self, requests: socket.socket, wait: Callable[[], object]) -> None:
        requests.setblocking(True)
        self._requests = requests
        self._wait = wait

    @classmethod
    def forked(cls, work: Work) -> ForkServer:
        """
        A lock that another thread holds at the fork stays held in every worker. So this refuses once a thread of the
        run has started that calls user code or makes requests, and `sdk.process` frees the locks of the logs.
        """
        if busy := [each.name for each in threading.enumerate() if _may_hold_locks(each)]:
            raise RuntimeError(f"worker processes can't be forked beside {busy}; this is a bug in airflow-taskiter")
        requests, theirs = socket.socketpair()

        def serve() -> None:
            requests.close()
            _serve(theirs, work)

        with theirs:
            return cls(requests, partial(os.waitpid, _fork(serve), 0))

    @classmethod
    def fresh(cls, make_work: Callable[[], Work]) -> ForkServer:
        """Start a new interpreter that can call Airflow. ``make_work`` is pickled, and called there once."""
        requests, theirs = socket.socketpair()
        with theirs:
            parts = sys.path, child_address(), partial(_serve_afresh, theirs.fileno(), make_work)
            pickles = b"".join(map(pickle.dumps, parts))
            command = [sys.executable, "-P", "-c", _FRESH_START]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], process_group=0)
        assert process.stdin is not None
        with suppress(BrokenPipeError), process.stdin:  # If it has died, `wait` says so.
            process.stdin.write(pickles)
        return cls(requests, process.wait)

    def start_worker(self) -> tuple[int, WorkerPipes]:
        (work, their_work), (control, their_control) = Pipe(), Pipe()
        with their_work, their_control:
            socket.send_fds(self._requests, [b"w"], [their_work.fileno(), their_control.fileno()])
        if isinstance(pid := control.recv(), OSError):
            raise pid
        return pid, WorkerPipes(work, control)

    def close(self) -> None:
        """Have it kill all workers and end."""
        self._requests.shutdown(socket.SHUT_RDWR)

    def wait(self) -> None:
        with suppress(ChildProcessError):  # Something else in the task has reaped it.
            self._wait()


def _may_hold_locks(thread: threading.Thread) -> bool:
    """The channel's threads hold only the channel's own, which a child replaces, and those for requests are idle."""
    is_ours = thread.name.startswith("taskiter-") and thread is not threading.current_thread()
    return is_ours and execution.has_own_process() and not thread.name.startswith(_HARMLESS_THREADS)


def _fork(main: Callable[[], None]) -> int:
    """Run ``main`` in a process group of its own: the task decides when it ends, and after which ``on_kill()``."""
    flush_output()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # The channel's threads are idle.
        if pid := os.fork():
            return pid
    try:
        os.setpgid(0, 0)
        main()
    except BaseException as error:
        leave_as_a_program(error)
    leave(0)


def _serve_afresh(descriptor: int, make_work: Callable[[], Work]) -> None:
    os.set_inheritable(descriptor, False)
    _serve(socket.socket(fileno=descriptor), make_work())
    leave(0)


def _serve(requests: socket.socket, work: Work) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    gc.freeze()  # A collection in a worker would copy every page that it looks at.
    requests.settimeout(_POLL_SECONDS)
    workers: dict[int, WorkerPipes] = {}

    def become_worker(pipes: WorkerPipes) -> None:
        requests.close()
        for others in workers.values():
            others.work.close()
            others.control.close()
        work(pipes)

    def start(pipes: WorkerPipes) -> None:
        answer: int | OSError
        try:
            answer = _fork(lambda: become_worker(pipes))
            workers[answer] = pipes
        except OSError as error:
            answer = error
        pipes.control.send(answer)

    try:
        while True:
            _reap(workers)
            with suppress(TimeoutError):
                request, descriptors, _, _ = socket.recv_fds(requests, 1, 2)
                if not request:
                    return
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, False)
                start(WorkerPipes(*map(Connection, descriptors)))
    finally:
        kill_all(descendants())
        for pid in workers:
            _kill_group(pid)
            os.waitpid(pid, 0)


def _reap(workers: dict[int, WorkerPipes]) -> None:
    while workers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        pid, status = ended
        pipes = workers.pop(pid)
        _kill_group(pid)
        with suppress(OSError):
            pipes.control.send(os.waitstatus_to_exitcode(status))
        for line in pipes:  # Shut down, since a child of the worker may hold a copy.
            with line, socket.socket(fileno=os.dup(line.fileno())) as same, suppress(OSError):
                same.shutdown(socket.SHUT_RDWR)


def _kill_group(leader: int) -> None:
    with suppress(OSError):
        os.killpg(leader, signal.SIGKILL)
