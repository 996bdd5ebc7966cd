"""What a process that runs items changes about itself, so that a fork, a crash or an odd error harms no other item."""

from __future__ import annotations

import ctypes
import faulthandler
import logging
import os
import signal
import threading
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import structlog
from structlog._output import WRITE_LOCKS

_STDERR = 2
_M_MMAP_THRESHOLD = -3

_guards_forks = False
_forking = threading.local()


def give_back_large_blocks() -> None:
    """Have glibc return them when they are freed. Each thread's heap would keep the most that it has ever held."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def die_of_segfaults() -> None:
    """For the main thread. Parsing a Dag leaves a Python handler behind, under which a real fault repeats for ever."""
    faulthandler.disable()
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    faulthandler.enable(_STDERR, all_threads=False)


@contextmanager
def guarded_forks() -> Iterator[None]:
    """
    Meanwhile, a forked child can log whatever the other threads were doing, and SIGTERM ends it.

    Airflow's handler ignores that signal in a child, and `multiprocessing.Pool` waits for ever for such a worker.
    """
    global _guards_forks
    _guards_forks = True
    try:
        yield
    finally:
        _guards_forks = False


def log_chains() -> list[list[Any]]:
    """Return the processors of structlog's loggers, and then those of `logging`'s. Loggers hold these very lists."""
    chains = [getattr(handler.formatter, "foreign_pre_chain", None) for handler in logging.root.handlers]
    return [chain for chain in (structlog.get_config()["processors"], *chains) if isinstance(chain, list)]


def log_any_text() -> None:
    """From now on, a lone surrogate in a logged error is escaped. Airflow's JSON encoder would raise."""
    for chain in log_chains():
        if _escape_surrogates not in chain:
            has_renderer = chain is structlog.get_config()["processors"]
            chain.insert(len(chain) - has_renderer, _escape_surrogates)


def _escape_surrogates(logger: Any, method: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    for name in ("event", "exception", "error_detail"):
        if name in event:
            event[name] = _escaped(event[name])
    return event


def _escaped(value: Any) -> Any:
    if type(value) is str:
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if type(value) is dict:
        return {name: _escaped(each) for name, each in value.items()}
    return [_escaped(each) for each in value] if type(value) is list else value


def _before_fork() -> None:
    # Python forgets a signal that comes before the child has its own handler, so until then it has to wait.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) if _guards_forks else None


def _restore_mask() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    if _guards_forks:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for lock in list(WRITE_LOCKS.values()):
            if lock.locked():  # By a thread that the child doesn't have.
                lock.release()
    _restore_mask()


os.register_at_fork(before=_before_fork, after_in_parent=_restore_mask, after_in_child=_in_child)
