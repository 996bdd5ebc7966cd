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

from taskiter_runner.core.fingerprint import SCALARS
from taskiter_runner.sdk.xcom_args import LAZY_SEQUENCES, Reference

MOST_COPIED = 200
"""A value that all items share is copied for each if it holds at most this many values, nested ones included."""

_DATA_MARKS = ("__dataclass_fields__", "__attrs_attrs__", "__pydantic_fields__", "template_fields", "openapi_types")


def private_copy(value: Any, is_shared: Callable[[Any], bool] | None = None) -> Any:
    """
    Copy containers and data objects, all the way down. Anything else, such as a client or a function, is shared.

    :param is_shared: Picks more values to share.
    """
    kind = type(value)
    if kind in SCALARS or (is_shared and is_shared(value)):
        return value
    if kind is dict and SCALARS.issuperset(map(type, value.values())):
        return value.copy()
    return Copier(is_shared and (lambda each: each if is_shared(each) else COPY)).copy(value)


COPY: Any = object()


class Copier:
    """
    Copies one value without recursing. A part that occurs twice is copied once, so the copy has the original's shape.

    :param stand_in: Gives what to put in place of a part, or `COPY`.
    """

    def __init__(self, stand_in: Callable[[Any], Any] | None) -> None:
        self.has_met_a_part_twice = False
        self._stand_in = stand_in
        self._copies: dict[int, Any] = {}
        self._unfilled: list[tuple[Any, Any]] = []
        """Originals, with their shallow copies."""

    def copy(self, value: Any) -> Any:
        result, begin = self._begin(value), self._begin
        for original, clone in self._unfilled:  # It grows meanwhile.
            if isinstance(original, dict | list | deque):
                for key, member in original.items() if isinstance(original, dict) else enumerate(original):
                    if type(member) not in SCALARS:
                        clone[key] = begin(member)
            if type(original) is not dict and type(original) is not list:
                for name, member in _attributes(original).items():
                    object.__setattr__(clone, name, begin(member))
        return result

    def _begin(self, value: Any) -> Any:
        """Return the copy. A mutable one still holds the original's members."""
        kind: Any = type(value)
        if kind in SCALARS:
            return value
        if id(value) in self._copies:
            self.has_met_a_part_twice = True
            return self._copies[id(value)]
        if self._stand_in and (other := self._stand_in(value)) is not COPY:
            return other
        if kind is dict or kind is list:
            clone = value.copy()
        elif kind is tuple and SCALARS.issuperset(map(type, value)):
            self._copies[id(value)] = value
            return value
        elif not is_data(kind):
            return value.copy() if _is_array(value) else value
        elif isinstance(value, tuple):
            return self._tuple(value)
        else:
            clone = copy.copy(value)
        self._copies[id(value)] = clone
        self._unfilled.append((value, clone))
        return clone

    def _tuple(self, value: tuple[Any, ...]) -> Any:
        """A tuple can't be filled later, so those directly inside it come first."""
        path: list[tuple[Any, list[Any]]] = [(value, [])]
        while True:
            original, copied = path[-1]
            if len(copied) < len(original):
                if self._is_uncopied_tuple(member := original[len(copied)]):
                    path.append((member, []))
                else:
                    copied.append(self._begin(member))
                continue
            clone = self._copies[id(original)] = tuple.__new__(type(original), copied)
            path.pop()
            if not path:
                return clone
            path[-1][1].append(clone)

    def _is_uncopied_tuple(self, value: Any) -> bool:
        if not isinstance(value, tuple) or id(value) in self._copies or not is_data(value.__class__):
            return False
        return self._stand_in is None or self._stand_in(value) is COPY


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
        copier = Copier(lambda each: each if _is_array(each) else COPY)
        self._original = copier.copy(value)
        self._is_tree = not copier.has_met_a_part_twice

    def has_changed(self) -> bool:
        with suppress(Exception):
            # Fast, and compares members by identity first. But it compares a part as often as it occurs.
            if self._is_tree and [self.value] == [self._original]:
                return False
        try:  # A NaN, an array or an object with no __eq__ differs from its own copy.
            return not _is_copy_of(self._original, self.value)
        except RuntimeError:  # It is being changed just now.
            return True


def _is_copy_of(original: Any, value: Any) -> bool:
    waiting, compared = [(original, value)], set()
    while waiting:
        original, value = waiting.pop()
        if original is value or (id(original), id(value)) in compared:
            continue
        if type(original) is not type(value):
            return False
        if type(value) in SCALARS or isinstance(value, set | bytearray):
            if original != value:
                return False
            continue
        if not is_data(value.__class__) or (isinstance(value, dict) and list(original) != list(value)):
            return False
        before, after = list(members(original)), list(members(value))
        if len(before) != len(after):
            return False
        compared.add((id(original), id(value)))
        waiting += zip(before, after, strict=True)
    return True


def _is_array(value: Any) -> bool:
    """Say whether this is something like a NumPy array or a DataFrame."""
    return all(hasattr(type(value), name) for name in ("__array__", "copy", "shape"))


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, dict | list | set | deque | bytearray):
        return dict(getattr(value, "__dict__", {}))
    state: Any = object.__getstate__(value)
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})
