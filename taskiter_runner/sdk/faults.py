"""From an item's error to its `Fault`. Items that fail in one place share the work of formatting its frames."""

from __future__ import annotations

import os
import sys
import sysconfig
import traceback
from functools import lru_cache
from itertools import dropwhile

from taskiter_runner.core.errors import Line, lines_of, message_of
from taskiter_runner.core.outcome import Fault
from taskiter_runner.sdk.masking import ERROR_LENGTH, masked

FRAMES_LENGTH = 2000
LONG_MESSAGE_LENGTH = 5000
_LINKED_MESSAGE_LENGTH = 200
_MOST_LINKED = 3

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_OURS, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))


def fault_of(error: BaseException) -> Fault:
    kind = type(error).__name__[:100]
    where, frames = _formatted(tuple(lines_of(error)))
    later = error
    for _ in range(_MOST_LINKED):
        if (earlier := _linked_to(later)) is None:
            break
        message = masked(message_of(earlier), _LINKED_MESSAGE_LENGTH)
        own = f"{_formatted(tuple(lines_of(earlier)))[1]}{type(earlier).__name__}: {message}"
        frames, later = f"{own}\n\nThat led to:\n\n{frames}", earlier
    if later is not error:
        frames = masked(frames, FRAMES_LENGTH, keep_end=True)
    whole, room = message_of(error), ERROR_LENGTH - len(kind) - 2
    return Fault(kind, masked(whole, room), where, frames, None, _both_ends(whole) if len(whole) > room else None)


def _both_ends(message: str) -> str:
    whole, half = masked(message, sys.maxsize), LONG_MESSAGE_LENGTH // 2
    return whole if len(whole) <= LONG_MESSAGE_LENGTH else f"{whole[:half]} … {whole[3 - half :]}"


def _linked_to(error: BaseException) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):
        return error.exceptions[0]
    return error.__cause__ if error.__suppress_context__ else error.__context__


@lru_cache(maxsize=256)
def _formatted(lines: tuple[Line, ...]) -> tuple[str, str]:
    """Return the innermost line of the user's own code, or failing that the innermost line; and all the frames."""
    if not lines:
        return "", ""
    file, function, number = next((one for one in reversed(lines) if not one[0].startswith(_LIBRARIES)), lines[-1])
    shown = list(dropwhile(lambda one: one[0].startswith(_OURS), lines)) or lines[-1:]
    frames = traceback.format_list([traceback.FrameSummary(file, number, name) for file, name, number in shown])
    text = "".join(["Traceback (most recent call last):\n", *frames])
    return masked(f"{os.path.basename(file)}:{number} in {function}", 200), masked(text, FRAMES_LENGTH, keep_end=True)
