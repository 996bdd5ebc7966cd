"""Keeping what one indexed task does to its arguments away from the others."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache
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
        return value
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
    return issubclass(kind, dict | list | set | deque | bytearray) or any(hasattr(kind, mark) for mark in _DATA_MARKS)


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
        for member in members(waiting.pop()):
            if (size := size + 1) > MOST_COPIED:
                return True
            waiting.append(member)
    return False


class Guarded:
    """A value that is too large to copy for each item, and the means to tell whether one of them changed it."""

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self.value = value
        try:
            self._original = private_copy(value, _equals_only_itself)
        except RecursionError:  # It contains itself, and so can't be compared either.
            self._original = value

    def has_changed(self) -> bool:
        try:
            return bool([self.value] != [self._original])  # Lists compare their members by identity first.
        except Exception:  # Only a changed member gets as far as an __eq__ that can fail, such as an array's.
            return True


def _equals_only_itself(value: Any) -> bool:
    return not any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1])


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, dict | list | set | deque | bytearray):
        return dict(getattr(value, "__dict__", {}))
    state: Any = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})
