"""
Reading a mapped upstream by offset, without losing or doubling a value.

Airflow serves the values in order, and does not say which instance gave each. While a cleared instance's value is
missing, all later ones stand one offset lower. So every read is held to the number of values that there were at first:

- A slice whose stop is given from the end makes the server count, and the length of the reply shows the result.
- For a slice at either end that is one statement. For others the server counts just before it selects, so we count
  again afterwards, before anyone sees the values.
- The first read is not checked, so that one value costs one request. It is read again and compared if a second follows.
- If some instances have no value, one may gain a value as another loses its own. Then none may have run again, and none
  that the reader waited for may be unfinished.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec

from taskiter_runner.sdk.upstreams import MappedUpstream, is_timeout


class UpstreamChanged(RuntimeError):
    """It is no IndexError or KeyError, which Airflow's wrappers would take for the end of the values."""


class Reply(NamedTuple):
    values: list[Any]
    size: int
    """In bytes."""
    digest: int

    @classmethod
    def of(cls, values: list[Any]) -> Reply:
        text = msgspec.json.encode(values)
        return cls(values, len(text), hash(text))


class _UncheckedRead(NamedTuple):
    part: slice
    length: int
    digest: int


class OffsetReader:
    """For one thread at a time. Once it has raised `UpstreamChanged`, it always does."""

    def __init__(self, upstream: MappedUpstream) -> None:
        self._upstream = upstream
        self._length: int | None = None
        self._has_gaps = False
        self._tries: set[tuple[int, float | None]] | None = None
        self._first: _UncheckedRead | None = None
        self._change: str | None = None

    def length(self) -> int:
        """Return the number of values, to which all reads are held from now on."""
        if self._change:
            raise self._changed(self._change)
        if self._length is None:
            upstream = self._upstream
            length = upstream.length()
            instances = upstream.count_instances() if upstream.knows_instances else length
            self._has_gaps = instances != length
            if instances > length and upstream.was_awaited:
                if unfinished := upstream.count_instances(unfinished=True):
                    raise self._changed(f"{unfinished:,} of its instances are no longer finished")
                self._recount(length)
            self._length = length
        return self._length

    def read(self, part: slice) -> Reply:
        if self._length is None and self._first is None:
            reply = Reply.of(self._upstream.fetch(part))
            self._first = _UncheckedRead(part, len(reply.values), reply.digest)
            if reply.values:
                return reply
        everything = range(self.length())  # An empty first reply is checked at once, as no second read would follow.
        if self._has_gaps and self._tries is None and everything[part] != everything and everything[part]:
            self._tries = self._upstream.finished_tries()
        reply = self._counted(part)
        self._check(part, reply)
        return reply

    def _check(self, part: slice, reply: Reply) -> None:
        everything = range(self.length())
        asked = everything[part]
        if self._first:
            self._compare(self._first, asked, reply)
            self._first = None
        if not asked:
            return
        if not (asked.step == 1 and (0 in asked or len(everything) - 1 in asked)):
            self._recount(len(everything))
        if self._tries and (again := self._tries - self._upstream.finished_tries()):
            raise self._changed(f"its instance {min(index for index, _ in again)} was cleared")

    def _compare(self, earlier: _UncheckedRead, asked: range, reply: Reply) -> None:
        """Raise unless an earlier read gives the same values now. ``reply`` may hold them."""
        everything = range(self.length())
        wanted = everything[earlier.part]
        if earlier.length == len(wanted) and len(wanted) in (0, len(everything)):
            return
        if wanted.step == asked.step == 1 and asked.start <= wanted.start and wanted.stop <= asked.stop:
            again = Reply.of(reply.values[wanted.start - asked.start : wanted.stop - asked.start])
        else:
            again = self._counted(earlier.part)
        if again.digest != earlier.digest:
            raise self._changed("those read earlier are no longer where they were")

    def _counted(self, part: slice) -> Reply:
        length = self.length()
        if not (asked := range(length)[part]):
            return Reply.of([])
        try:
            values = self._upstream.fetch(
                slice(asked.start or None, asked.stop - length or None) if asked.step == 1 else part
            )
        except Exception as error:
            if not is_timeout(error):
                self._recount(length)  # On Airflow 3.3, a stop that has come to lie before the start is a server error.
            raise
        if len(values) != len(asked):
            raise self._changed(f"there were no longer {length:,}")
        return Reply.of(values)

    def _recount(self, length: int) -> None:
        if self._upstream.count_values() != length:
            raise self._changed(f"there were no longer {length:,}")

    def _changed(self, how: str) -> UpstreamChanged:
        self._change, name = how, self._upstream.task_id
        return UpstreamChanged(
            f"the values of {name} changed while this task read them ({how}), so one could be lost or read twice. "
            f"An instance of {name} was cleared or is still running; run this task again once all have finished"
        )
