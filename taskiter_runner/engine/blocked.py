"""Finding the call in which another thread waits, and raising an error there. This costs nothing until it is asked."""

from __future__ import annotations

import ast
import inspect
import linecache
import sys
import threading
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import Any

from taskiter_runner.core.frames import current_frames

_OURS = ("taskiter_runner.", "taskiter_comms.", "airflow.sdk.execution_time.comms")
_WRAPPERS = "taskiter_runner.core.ambient.threads"
"""Its frames stand between anyone's code and a queue, a semaphore or a pool."""


class Call:
    """What a thread was calling when it was last looked at. That is never Python code, which would have a frame."""

    def __init__(self, thread: int, frame: FrameType) -> None:
        self.thread, self.frame = thread, frame
        self._instruction = frame.f_lasti
        linecache.lazycache(frame.f_code.co_filename, frame.f_globals)
        self._path = _callee(frame.f_code, self._instruction)
        self.name = self._path[-1] if self._path else ""
        """As the source spells it, such as ``recv``. It is empty if the thread is at no call."""

    @property
    def is_ours(self) -> bool:
        """Whether this package or the channel to the supervisor makes it, itself or through the standard library."""
        frame: FrameType | None = self.frame
        while frame is not None:
            module = str(frame.f_globals.get("__name__"))
            if module == _WRAPPERS and frame.f_code.co_name in ("run", "_start"):  # A user's job, or a thread's start.
                return frame.f_code.co_name == "_start"
            if module != _WRAPPERS and module.partition(".")[0] not in sys.stdlib_module_names:
                return module.startswith(_OURS)
            frame = frame.f_back
        return True

    @property
    def is_on_condition(self) -> bool:
        """Events, queues and futures all wait that way."""
        return self.frame.f_code is threading.Condition.wait.__code__ and self._path == ("waiter", "acquire")

    def owners(self) -> list[Any]:
        """For ``self._sock.recv()``, return ``self`` and ``self._sock``. No code of theirs is run."""
        found: list[Any] = []
        for name in self._path[:-1]:
            variables = self.frame.f_locals if name in self.frame.f_locals else self.frame.f_globals
            found.append(inspect.getattr_static(found[-1], name, None) if found else variables.get(name))
        return found

    def fail_with(self, error: type[BaseException]) -> bool:
        """Have it raise this as soon as it returns. Say no if the thread has gone on."""
        import ctypes

        signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)
        raise_in = signature(("PyThreadState_SetAsyncExc", ctypes.pythonapi))
        frame = current_frames().get(self.thread)
        # Python changes threads only after a call or a jump back, so none comes between this check and the raising.
        return frame is self.frame and frame.f_lasti == self._instruction and bool(raise_in(self.thread, error))


@lru_cache(maxsize=256)
def _callee(code: CodeType, instruction: int) -> tuple[str, ...]:
    """Return the names in ``a.b.c()``. What is not a name, as in ``a().c()``, is empty."""
    try:
        first, last, start, end = next(islice(code.co_positions(), instruction // 2, None))
        lines = [line.encode() for line in linecache.getlines(code.co_filename)[(first or 1) - 1 : last]]
        lines[-1] = lines[-1][:end]
        call = ast.parse(b"(%s)" % b"".join(lines)[start:], mode="eval").body
    except (SyntaxError, ValueError, IndexError, StopIteration):
        return ()
    if not isinstance(call, ast.Call):
        return ()
    names, part = [], call.func
    while isinstance(part, ast.Attribute):
        names.append(part.attr)
        part = part.value
    return part.id if isinstance(part, ast.Name) else "", *reversed(names)
