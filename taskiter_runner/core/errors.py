"""An item's error as something to keep: with its whole traceback, and none of the data that its frames held."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import FrameType, FunctionType, TracebackType

MOST_LINKED = 20

Line = tuple[str, str, int]
"""A file, a function and a line number."""


def with_causes(error: BaseException) -> list[BaseException]:
    """Hooks wrap a client's error in their own, with or without ``from``, and task groups wrap it in a group."""
    errors = [error]
    for each in errors:
        if len(errors) >= MOST_LINKED:
            break
        if isinstance(each, BaseExceptionGroup):
            errors += each.exceptions
        elif (cause := each.__context__ if each.__cause__ is None else each.__cause__) is not None:
            errors.append(cause)
    return errors[:MOST_LINKED]


def lines_of(error: BaseException) -> list[Line]:
    """Return its traceback, outermost first."""
    lines, entry = [], error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        lines.append((code.co_filename, code.co_name, entry.tb_lineno or 0))
        entry = entry.tb_next
    return lines


def traceback_of(lines: Sequence[Line]) -> TracebackType | None:
    entry = None
    for file, function, number in reversed(lines):
        entry = TracebackType(entry, _empty_frame(file, function), -1, number)
    return entry


def release_frames(error: BaseException) -> None:
    """Give the error, and all that are linked to it, tracebacks that read the same and hold no variables."""
    waiting: list[BaseException | None] = [error]
    seen = set()
    while waiting:
        if (each := waiting.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            each.with_traceback(traceback_of(lines_of(each)))
            waiting += (each.__cause__, each.__context__)
            if isinstance(each, BaseExceptionGroup):
                waiting += each.exceptions


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(the exception could not be turned into text)"


@lru_cache(maxsize=1024)
def _empty_frame(file: str, function: str) -> FrameType:
    """A generator that never starts has a frame, and no caller for that to keep alive."""
    code = _nothing.__code__.replace(co_filename=file, co_name=function, co_qualname=function)
    return FunctionType(code, {})().gi_frame  # type: ignore[no-any-return]


def _nothing() -> Iterator[None]:
    yield
