"""Keeping what one indexed task does to its arguments away from the others."""

from __future__ import annotations

import copy
import math
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any

from airflow.sdk import DAG, BaseOperator

from taskiter_runner.fingerprint import SCALARS
from taskiter_runner.sdk.xcom_args import LAZY_SEQUENCES, Reference

MOST_COPIED = 200
"""A value that all items share is copied for each if it holds at most this many values, nested ones included."""

_DATA_MARKS = ("__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__", "template_fields", "openapi_types")


def private_copy(value: Any, is_shared: Callable[[Any], bool] | None = None) -> Any:
    """
    Copy containers and data objects, all the way down. Anything else, such as a client or a function, is shared.

    :param is_shared: Picks more values to share.
    """
    kind: Any = type(value)
    if kind in SCALARS or (is_shared and is_shared(value)):
        return value
    if kind is dict:
        return {key: each if type(each) in SCALARS else private_copy(each, is_shared) for key, each in value.items()}
    if kind is list or kind is tuple:
        return kind([each if type(each) in SCALARS else private_copy(each, is_shared) for each in value])
    if not is_data(kind):
        return value.copy() if _is_array(value) else value
    if isinstance(value, tuple):
        return tuple.__new__(kind, [private_copy(each, is_shared) for each in value])
    clone = copy.copy(value)
    if isinstance(value, dict | list | deque):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            clone[key] = private_copy(member, is_shared)
    for name, member in _attributes(value).items():
        object.__setattr__(clone, name, private_copy(member, is_shared))
    return clone


@cache
def is_data(kind: Any) -> bool:
    if issubclass(kind, (Reference, DAG, BaseOperator, type, *LAZY_SEQUENCES)):
        return False
    if issubclass(kind, tuple):
        return kind is tuple or hasattr(kind, "_fields")
    return issubclass(kind, dict | list | set | deque | bytearray | UserDict | UserList) or any(
        hasattr(kind, mark) for mark in _DATA_MARKS
    )


def members(value: Any) -> Iterable[Any]:
    """Return the values directly inside a container or a data object."""
    if not is_data(value.__class__):
        return ()
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple | set | deque | bytearray) else _attributes(value).values()


def is_large(value: Any) -> bool:
    waiting, size = [value], 0
    while waiting:
        if _is_array(value := waiting.pop()):
            size += math.prod(value.shape)
        for member in islice(members(value), MOST_COPIED + 1):
            size += 1
            waiting.append(member)
        if size > MOST_COPIED:
            return True
    return False


class Guarded:
    """A value that is too large to copy for each item, and the means to tell whether one of them changed it."""

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self.value = value
        try:
            self._original = private_copy(value, _is_array)
        except RecursionError:  # It contains itself, and so can't be compared either.
            self._original = value

    def has_changed(self) -> bool:
        with suppress(Exception):
            if [self.value] == [self._original]:  # Fast, and compares members by identity first.
                return False
        try:  # A NaN, an array or an object with no __eq__ differs from its own copy.
            return not _is_copy_of(self._original, self.value)
        except RuntimeError:  # It is being changed just now.
            return True


def _is_copy_of(original: Any, value: Any) -> bool:
    if original is value:
        return True
    if type(original) is not type(value) or not is_data(value.__class__):
        return type(original) is type(value) and type(value) in SCALARS and bool(original == value)
    if isinstance(value, set | bytearray):
        return bool(original == value)
    if isinstance(value, dict) and list(original) != list(value):
        return False
    before, after = list(members(original)), list(members(value))
    return len(before) == len(after) and all(map(_is_copy_of, before, after))


def _is_array(value: Any) -> bool:
    """Say whether this is something like a NumPy array or a DataFrame."""
    return all(hasattr(type(value), name) for name in ("__array__", "copy", "shape"))


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, dict | list | set | deque | bytearray):
        return dict(getattr(value, "__dict__", {}))
    state: Any = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})
