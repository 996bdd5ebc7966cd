"""
Finding the threads that make a fork unsafe.

A fork copies a library's pool without its threads, so the child waits for ever for them. Native threads don't show in
`threading`, so the system is asked.
"""

from __future__ import annotations

import os
import signal
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path

import psutil

from taskiter_runner.core.frames import current_frames

_THREADS = Path("/proc/self/task")
_UNNAMED = "unnamed"
_SECONDS_TO_END = 0.25
"""The system still lists a thread for a moment after it has been joined."""
_NEVER_WAITED_FOR = ("jemalloc_bg_thd", "polars-ooc-clea")
"""Importing pyarrow or polars starts these, and a child does without them."""
_TITLES = ("python", "pytest", "[pytest", "airflow")
"""A thread without a name has its process's, which may have changed since."""
_FORK_AWARE = ("taskiter-", "Otel", "sentry", "raven-sentry")
"""A child starts its own, if it needs them."""


def of_python() -> set[str]:
    """Return the names of the threads that other code than ours has started from Python."""
    others = [each for each in threading.enumerate() if each is not threading.main_thread()]
    names = {each.name for each in others if not each.name.startswith(_FORK_AWARE) and not _is_only_a_monitor(each)}
    return names | {_UNNAMED} if _unlisted() else names


def native() -> set[str]:
    """Return the names of the others. A pool that ends its threads before a fork, as numpy's BLAS does, is left out."""
    if (names := _native()) == {_UNNAMED}:  # Not beside others, whose handlers may not bear a fork.
        _fork_once()
        until = time.monotonic() + _SECONDS_TO_END
        while (names := _native()) and time.monotonic() < until:
            time.sleep(0.005)
    return names


def _is_only_a_monitor(thread: threading.Thread) -> bool:
    return type(thread).__module__.startswith("tqdm.")


def _unlisted() -> int:
    """Count the threads of Python that `threading` doesn't know, such as that of a pytest-xdist worker."""
    return len(current_frames().keys() - {each.ident for each in threading.enumerate()})


def _native() -> set[str]:
    if not _THREADS.is_dir():
        return {_UNNAMED} if psutil.Process().num_threads() > threading.active_count() + _unlisted() else set()
    names = {}
    for folder in _THREADS.iterdir():
        with suppress(OSError):  # It has ended.
            names[int(folder.name)] = (folder / "comm").read_text(errors="replace").strip()
    known = [os.getpid(), *(each.native_id or 0 for each in threading.enumerate())]  # A fork leaves the main id stale.
    inherited = {names.pop(thread, None) for thread in known}
    inherited |= {name for name in names.values() if name.startswith(_TITLES)}
    named = {name for name in names.values() if name not in inherited and name not in _NEVER_WAITED_FOR}
    return named | {_UNNAMED} if sum(name in inherited for name in names.values()) > _unlisted() else named


def _fork_once() -> None:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if not (pid := os.fork()):
            os._exit(0)
    os.kill(pid, signal.SIGKILL)  # It may be stuck in a library's handler.
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)
