"""For the one step that can't bear a signal handler in its midst: handing the SDK's socket over to the channel."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

_HANDLED = (signal.SIGALRM, signal.SIGTERM, signal.SIGINT)  # execution_timeout, a kill, and Ctrl-C.


@contextmanager
def handlers_put_off() -> Iterator[None]:
    """
    Run the handlers of the signals that arrive in the block once it has ended.

    A signal mask would not do: another thread would take the signal, and Python would still run its handler here.
    """
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: handler for number in _HANDLED if is_main and callable(handler := signal.getsignal(number))}
    arrived: list[tuple[signal.Signals, FrameType | None]] = []
    is_over = False

    def stand_in(number: int, frame: FrameType | None) -> None:
        if is_over:  # It may stay for good, if a handler that is back in place raises before the others are.
            handlers[signal.Signals(number)](number, frame)
        else:
            arrived.append((signal.Signals(number), frame))

    try:
        for number in handlers:
            signal.signal(number, stand_in)
        yield
    finally:
        is_over = True
        with ExitStack() as due:  # Each is called, even if one raises.
            for number, frame in reversed(arrived):
                due.callback(handlers[number], number, frame)
            for number, handler in handlers.items():
                signal.signal(number, handler)
