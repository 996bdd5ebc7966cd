"""The processes that items have started."""

from __future__ import annotations

import os
import resource
from collections.abc import Iterable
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


def reaped_so_far() -> object:
    """Return something that changes whenever this process has waited for a child's end."""
    return resource.getrusage(resource.RUSAGE_CHILDREN)
