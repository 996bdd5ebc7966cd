"""Telling whether two set-ups are the same."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Collection, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any, NamedTuple
from uuid import UUID

from taskiter_runner.core.fingerprint import SCALARS
from taskiter_runner.sdk.hooks import NOT_STATE
from taskiter_runner.sdk.isolation import is_data

Key = object
"""Something hashable, which is only ever compared."""

_DEEPEST = 12
_VALUES = (date, time, timedelta, Decimal, PurePath, UUID, bytearray, range)


class TooDeep(Exception):
    """The value can't be compared, so what depends on it is not reused."""


class SetUp(NamedTuple):
    """A call of a hook's method, which is yet to be made."""

    hook: Any
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.function(self.hook, *self.args, **self.kwargs)

    def key(self, state: Mapping[str, Key], *more: object) -> Key:
        arguments = frozen((self.args, sorted(self.kwargs.items()), more))
        return type(self.hook), self.function, arguments, frozenset(state.items())


class Same:
    """Equal only to what stands for the very same object. It keeps that alive, or another could get its id."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def state_of(hook: Any, *, without: Collection[str] = (), clients: Collection[int] = ()) -> dict[str, Key]:
    """:param clients: The ids of objects that count as unchanged, whatever goes on inside them."""
    return {
        name: Same(value) if id(value) in clients else frozen(value)
        for name, value in vars(hook).items()
        if name not in NOT_STATE and name not in without
    }


def frozen(value: Any, depth: int = 0, *, looks_inside: bool = True) -> Key:
    """Data is compared by value. Another object must be the same one, with the same data in its own attributes."""
    kind: Any = type(value)
    if kind is str or value is None:
        return value
    if kind in SCALARS:
        return kind, value
    if depth > _DEEPEST:
        raise TooDeep
    if isinstance(value, _VALUES):
        return kind, repr(value)
    inside: Any
    if isinstance(value, Mapping):
        inside = [part for pair in list(value.items()) for part in pair]
    elif isinstance(value, list | tuple | set | frozenset | deque):
        inside = list(value)
    elif is_data(kind) or (kind.__module__, kind.__name__) == ("botocore.config", "Config"):
        inside = [part for pair in _fields(value) if pair[0] not in NOT_STATE for part in pair]
    elif looks_inside and not isinstance(value, type | FunctionType | ModuleType):
        return Same(value), frozen(getattr(value, "__dict__", None), depth + 1, looks_inside=False)
    else:
        return Same(value)
    return kind, *[frozen(part, depth + 1, looks_inside=looks_inside) for part in inside]


def is_object(value: Any) -> bool:
    """Say whether copying the hook's data leaves this shared, as it does a client."""
    return type(value) not in SCALARS and not is_data(value.__class__) and not isinstance(value, _VALUES)


def version_of(file: str) -> Key:
    try:
        status = os.stat(os.path.expanduser(file))
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _fields(value: Any) -> list[tuple[str, Any]]:
    state = object.__getstate__(value)
    parts: Any = state if isinstance(state, tuple) else [state]  # Its dict, and its slots.
    return [field for part in parts for field in (part or {}).items()]
