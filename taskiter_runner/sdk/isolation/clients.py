"""Telling the objects that no item gets a copy of."""

from __future__ import annotations

import functools
import sys
from typing import Any

from taskiter_runner.core.fingerprint import SCALARS
from taskiter_runner.sdk.isolation import named
from taskiter_runner.sdk.isolation.kinds import Kind, attributes, can_copy_itself, kind_of, parts
from taskiter_runner.sdk.isolation.seeds import is_seeded

_LOCKS = ("_thread", "threading", "asyncio.locks")


class Clients:
    """It remembers what it has seen by id, so it is for one thread and for values that stay as they are meanwhile."""

    def __init__(self) -> None:
        self._without: dict[int, Any] = {}

    def is_shared(self, value: Any) -> bool:
        return id(value) in named.objects or _is_marker(value) or self.is_client(value)

    def is_client(self, value: Any) -> bool:
        """Say whether it is or holds a lock, a socket or anything else that can't be copied."""
        match kind_of(type(value)):
            case Kind.CLIENT:
                return True
            case Kind.RANDOM:
                return not is_seeded(value)
            case Kind.RECORD:
                is_hook = hasattr(type(value), "get_connection")
                return not is_hook and any(type(each).__module__ in _LOCKS for each in parts(value))
            case Kind.OBJECT | Kind.OPAQUE | Kind.FUNCTION:
                return id(value) not in self._without and self._holds_client(value)
        return False

    def _holds_client(self, value: Any) -> bool:
        waiting, seen = [value], {id(value): value}
        has_opaque = has_unseeded = False
        for each in waiting:  # It grows meanwhile. A client's lock is seldom far down, and its tables may be large.
            kind = kind_of(type(each))
            if kind is Kind.CLIENT or (kind is Kind.OPAQUE and not can_copy_itself(each)):
                return True
            if kind is Kind.OPAQUE and hasattr(type(each), "__array__"):  # Such as a table of polars.
                continue
            has_opaque |= kind is Kind.OPAQUE
            if kind is Kind.RANDOM and not is_seeded(each):
                if has_opaque:  # Its own code would copy the generator too.
                    return True
                has_unseeded = True
            for part in getattr(each, "__dict__", {}).values() if kind is Kind.OPAQUE else parts(each):
                if type(part) not in SCALARS and id(part) not in seen and id(part) not in self._without:
                    seen[id(part)] = part
                    waiting.append(part)
        if not has_unseeded:
            self._without.update(seen)
        return False


def _is_marker(value: Any) -> bool:
    """Such as a library's ``NOT_SET``: it holds nothing, and stands for itself."""
    cls: Any = type(value)
    return kind_of(cls) is Kind.OBJECT and id(value) in _markers_of(cls)


@functools.lru_cache(maxsize=1024)
def _markers_of(cls: Any) -> dict[int, Any]:
    constants = [
        each
        for name, each in list(getattr(sys.modules.get(cls.__module__), "__dict__", {}).items())
        if name.isupper() and type(each) is cls and not attributes(each)
    ]
    return {id(each): each for each in (*constants, *vars(cls).values()) if type(each) is cls}
