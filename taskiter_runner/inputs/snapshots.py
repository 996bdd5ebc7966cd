"""A value as it is at this moment. A source runs ahead of its items, and may go on to change what it has yielded."""

from __future__ import annotations

import io
from collections.abc import AsyncIterator, Iterator
from itertools import islice
from typing import Any

from taskiter_runner.core.fingerprint import SCALARS
from taskiter_runner.sdk.isolation import COPY, own_copy
from taskiter_runner.sdk.isolation.clients import Clients

MOST_READ_AHEAD = 1_000_000

_LAZY = ("builtins", "itertools", "_csv", "csv")
"""The modules of iterators that are nothing more than their values."""

_are_scalars = SCALARS.issuperset

_AGAIN = "a second time, and it can't be copied"


class Snapshots:
    """For the values of one source, on one thread."""

    def __init__(self, origin: object) -> None:
        self._origin = origin
        self._streams: dict[int, Any] = {}
        """Those in the last value."""
        self._earlier: dict[int, Any] = {}
        self._last: Any = None
        """The last value that was not copied. Beside other values a client is harmless, but alone it is refilled."""

    @property
    def streams(self) -> list[Any]:
        """The open files, cursors and the like in the last value."""
        return list(self._streams.values())

    def of(self, value: Any) -> Any:
        if type(value) in SCALARS or (type(value) is tuple and _are_scalars(map(type, value)) and not self._streams):
            return value
        if self._streams or self._earlier:
            self._earlier, self._streams = self._streams, {}
        snapshot = own_copy(value, self._read_now)
        if snapshot is value and type(value) is not tuple:
            if value is self._last and Clients().is_client(value):
                raise self._refusal(value, _AGAIN)
            self._last = value
        return snapshot

    def _read_now(self, part: Any) -> Any:
        """An iterator, such as a group of ``groupby``, reads from something that the source is about to move on."""
        cls = type(part)
        if not (hasattr(cls, "__next__") or hasattr(cls, "__anext__")):
            return COPY
        if isinstance(part, Iterator) and cls.__module__ in _LAZY:
            values = [own_copy(each, self._read_now) for each in islice(part, MOST_READ_AHEAD + 1)]
            if len(values) > MOST_READ_AHEAD:
                raise self._refusal(part, f"with more than {MOST_READ_AHEAD:,} values")
            return iter(values)
        if isinstance(part, AsyncIterator) and cls.__module__ in _LAZY:
            raise self._refusal(part, "which an item could read only after the source has moved on")
        is_output = isinstance(part, io.IOBase) and (part.closed or not part.readable())
        if not is_output and Clients().is_client(part):
            if id(part) in self._earlier:
                raise self._refusal(part, _AGAIN)
            self._streams[id(part)] = part
        return COPY

    def _refusal(self, part: Any, why: str) -> TypeError:
        return TypeError(
            f"{self._origin} gave an object of type {type(part).__name__} {why}; "
            "yield a list of its values, or what an item needs to get them itself"
        )
