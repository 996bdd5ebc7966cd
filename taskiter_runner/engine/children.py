"""The processes that items have started."""

from __future__ import annotations

import os
import resource
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

from taskiter_runner.sdk.execution import has_own_process


def descendants() -> set[psutil.Process]:
    """Include the orphans, such as a shell's ``(job &)``, that are still in a process group which one of ours leads."""
    found = set(psutil.Process().children(recursive=True))
    leaders = {process.pid for process in found}
    if os.getpgrp() == os.getpid() and has_own_process():
        leaders.add(os.getpid())
    for pid in psutil.pids() if leaders else ():
        with suppress(OSError, psutil.Error):
            if pid not in leaders and os.getpgid(pid) in leaders:
                found.add(psutil.Process(pid))
    return found


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


class GroupSignalDoubt:
    """
    Tells whether outcomes may owe something to a signal. For one thread.

    Airflow signals the task's whole process group. An item whose child died of that can return half an answer before
    the signal's handler has set the stop flag.

    :param was_signalled: Waits for the handler of any signal that is under way, and says whether there was one.
    """

    def __init__(self, was_signalled: Callable[[], bool]) -> None:
        self._was_signalled = was_signalled
        self._reaped_unsignalled = _reaped()

    def applies(self) -> bool:
        """Say so for all outcomes up to now."""
        has_children, reaped = _has_children(), _reaped()  # In this order, as one may be reaped in between.
        if not has_children and reaped == self._reaped_unsignalled:
            return False
        if self._was_signalled():
            self._reaped_unsignalled = None
            return True
        self._reaped_unsignalled = reaped
        return False


def _has_children() -> bool:
    """Also those that have ended and that nobody has waited for."""
    if not hasattr(os, "waitid"):  # macOS has it from Python 3.13.
        return bool(psutil.Process().children())
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _reaped() -> object:
    """Return something that changes whenever this process has waited for a child's end."""
    return resource.getrusage(resource.RUSAGE_CHILDREN)
