"""Puts an item's name in front of whatever its code logs or prints, at no cost to items that do neither."""

from __future__ import annotations

import io
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TextIO, cast

from taskiter_runner.core.ambient.owners import current_item
from taskiter_runner.sdk.masking import one_line
from taskiter_runner.sdk.process import log_chains

if TYPE_CHECKING:
    from taskiter_runner.items.task import IndexedTask

_LONGEST_PARTIAL_LINE = 65536

_labelling: ContextVar[bool] = ContextVar("taskiter_labelling", default=False)
"""Rendering a label can itself log, and that line must not ask for the label again."""


def attribute_output(task: str) -> Callable[[], None]:
    """Prefix this process's log records and printed lines with ``task[17] (label):``. Return the way to undo it."""

    def prefix(item: IndexedTask) -> str:
        label = None
        if not _labelling.get():
            token = _labelling.set(True)
            try:
                label = one_line(item.label_in_log)
            finally:
                _labelling.reset(token)
        return f"{task}[{item.index}] ({label}): " if label else f"{task}[{item.index}]: "

    def processor(logger: Any, method: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
        if (item := current_item()) is not None:
            # With arguments, the message is still a format string.
            text = prefix(item).replace("%", "%%") if event.get("positional_args") else prefix(item)
            event["event"] = f"{text}{event.get('event', '')}"
        return event

    with ExitStack() as undo:
        for chain in log_chains():
            if processor not in chain:
                chain.insert(0, processor)
                undo.callback(chain.remove, processor)
        for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
            prefixed = _PrefixedStream(stream, prefix)
            undo.callback(prefixed.finish_lines)
            undo.enter_context(redirect(cast(TextIO, prefixed)))
        return undo.pop_all().close


class _PrefixedStream:
    """
    Writes items' text a whole line at a time, since ``print`` writes in pieces between which threads take turns.

    Any thread may write. Each has one unfinished line at most, which is ended when another item writes on that thread.
    """

    def __init__(self, stream: TextIO, prefix: Callable[[IndexedTask], str]) -> None:
        self._stream = stream
        self._prefix = prefix
        self._partial: dict[int, tuple[IndexedTask, str]] = {}
        self._inherited: list[TextIO] = []
        _streams.add(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if (item := current_item()) is None or not isinstance(text, str):  # Libraries probe a stream with bytes.
            return self._stream.write(text)
        thread = threading.get_ident()
        owner, begun = self._partial.pop(thread, (item, ""))
        if owner is not item or len(begun) > _LONGEST_PARTIAL_LINE:
            self._write_lines(owner, [begun])
            begun = ""
        *lines, rest = (begun + text).split("\n")
        if lines:
            self._write_lines(item, lines)
        if rest:
            self._partial[thread] = (item, rest)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        # Nobody calls finish_lines in a forked worker, which flushes after each item.
        if self._inherited and (partial := self._partial.pop(threading.get_ident(), None)):
            self._write_lines(partial[0], [partial[1]])
        self._stream.flush()

    def finish_lines(self) -> None:
        while self._partial:
            owner, begun = self._partial.popitem()[1]
            self._write_lines(owner, [begun])

    def start_afresh(self) -> None:
        """In a forked child. Another thread may have held the buffer's lock, and its text is the parent's to write."""
        self._partial.clear()
        self._inherited.append(stream := self._stream)  # Letting go of it would flush it.
        with suppress(AttributeError, OSError, ValueError):  # It is no file.
            file = open(stream.fileno(), "wb", closefd=False)  # noqa: SIM115 - It goes when the child does.
            self._stream = io.TextIOWrapper(file, stream.encoding, stream.errors, line_buffering=True)

    def _write_lines(self, item: IndexedTask, lines: list[str]) -> None:
        prefix = self._prefix(item)
        self._stream.write("".join(f"{prefix}{line}\n" for line in lines))


_streams: weakref.WeakSet[_PrefixedStream] = weakref.WeakSet()


def _after_fork() -> None:
    for stream in _streams:
        stream.start_afresh()


os.register_at_fork(after_in_child=_after_fork)
