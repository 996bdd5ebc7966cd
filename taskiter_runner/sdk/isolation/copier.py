"""Copying a value all the way down, with any part left as it is or replaced."""

from __future__ import annotations

import copy
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from types import CellType, FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

from taskiter_runner.core.fingerprint import SCALARS
from taskiter_runner.sdk.isolation.clients import Clients
from taskiter_runner.sdk.isolation.kinds import (
    WRAPPERS,
    Kind,
    attributes,
    has_slots,
    has_state,
    hook_base,
    is_array,
    is_data,
    is_hasher,
    kind_of,
    object_columns,
    parts,
)

COPY: Any = object()

Copies = dict[int, Any]
"""By the ids of their originals, which must be kept alive."""

_are_scalars = SCALARS.issuperset


def own_copy(value: Any, stand_in: Callable[[Any], Any] | None = None, copies: Copies | None = None) -> Any:
    """
    Copy all but clients.

    :param stand_in: As for a `Copier`. It is not asked about plain lists, tuples and dicts.
    """
    cls = type(value)
    if cls in SCALARS:
        return value
    if cls is tuple and _are_scalars(map(type, value)):
        return value
    if (cls is dict or cls is list) and (clone := copy_of_tree(value, set())) is not None:
        return clone
    clients = None

    def unless_shared(part: Any) -> Any:
        nonlocal clients
        if (cls := type(part)) is dict or cls is list or cls is tuple:
            return COPY
        if stand_in and (other := stand_in(part)) is not COPY:
            return other
        if kind_of(cls) is Kind.FIXED:
            return part
        clients = clients or Clients()
        return part if clients.is_shared(part) else COPY

    return Copier(unless_shared, copies).copy(value)


def copy_of_tree(value: Any, seen: set[int], depth: int = 20) -> Any:
    """A short cut for plain lists and dicts, none of which occurs twice. None if there is more to it."""
    if not depth or id(value) in seen:
        return None
    seen.add(id(value))
    clone = value.copy()
    if type(value) is list:
        kinds = set(map(type, value))
        if kinds <= SCALARS or (kinds == {tuple} and _are_scalars(map(type, chain.from_iterable(value)))):
            return clone
    for key, member in value.items() if type(value) is dict else enumerate(value):
        if type(key) not in SCALARS:
            return None
        if (cls := type(member)) in SCALARS or (cls is tuple and _are_scalars(map(type, member))):
            continue
        if (cls is not dict and cls is not list) or (member := copy_of_tree(member, seen, depth - 1)) is None:
            return None
        clone[key] = member
    return clone


def private_copy(value: Any) -> Any:
    """Copy containers, data objects and arrays, all the way down. Anything else is shared."""
    cls = type(value)
    if cls in SCALARS:
        return value
    if cls is dict and _are_scalars(map(type, value.values())):
        return value.copy()
    return Copier(_only_data).copy(value)


def _only_data(part: Any) -> Any:
    return COPY if is_data(cls := part.__class__) or is_array(cls) else part


class Copier:
    """
    Copies without recursing. A part that occurs twice is copied once, so the copy has the original's shape.

    :param stand_in: Gives what to put in place of a part, or `COPY`.
    :param copies: Those that other copiers have made for the same item. It adds its own.
    """

    def __init__(self, stand_in: Callable[[Any], Any], copies: Copies | None = None) -> None:
        self._stand_in = stand_in
        self._copies = {} if copies is None else copies
        self._unfilled: list[tuple[Any, Any]] = []
        """Originals, with their shallow copies."""
        self._filled = 0

    def copy(self, value: Any) -> Any:
        result, unfilled = self._begin(value), self._unfilled
        while self._filled < len(unfilled):
            self._fill(*unfilled[self._filled])
            self._filled += 1
        return result

    def _begin(self, value: Any) -> Any:
        """Return the copy. A mutable one still holds the original's members."""
        cls: Any = type(value)
        if cls in SCALARS:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if (clone := self._stand_in(value)) is not COPY:
            if clone is not value:
                self._copies[id(value)] = clone
            return clone
        if cls is dict or cls is list:
            clone = value.copy()
        elif cls is tuple and _are_scalars(map(type, value)):
            clone = self._copies[id(value)] = value
            return clone
        elif (clone := self._shallow(value, kind := kind_of(cls))) is COPY:
            clone = self._copies[id(value)] = self._whole(value, kind)
            return clone
        self._copies[id(value)] = clone
        if clone is not value:  # Its own code may say that it needs no copy.
            self._unfilled.append((value, clone))
        return clone

    def _shallow(self, value: Any, kind: Kind) -> Any:
        """`COPY` for what can't be filled later."""
        match kind:
            case Kind.CONTAINER:
                return _copy_of_container(value)
            case Kind.RECORD:
                return copy.copy(value) if is_data(value.__class__) else hook_base(type(value)).__new__(type(value))
            case Kind.OBJECT:
                if type(value) is SimpleNamespace:
                    return copy.copy(value)
                clone = object.__new__(type(value))
                _set_attributes(clone, attributes(value))  # Its hash may be asked for before it is filled.
                return clone
            case Kind.ARRAY | Kind.FRAME:
                return value.copy()
            case Kind.CELL:
                return CellType()
        return COPY

    def _whole(self, value: Any, kind: Kind) -> Any:
        if kind is Kind.TUPLE:
            return self._tuple(value)
        if kind is Kind.WRAPPER:
            new = list(map(self._begin, old := parts(value)))
            return value if list(map(id, new)) == list(map(id, old)) else WRAPPERS[type(value)][1](value, new)
        if kind is Kind.FUNCTION and has_state(value):
            defaults, keyword_defaults, *cells = map(self._begin, parts(value))
            clone = FunctionType(value.__code__, value.__globals__, value.__name__, defaults, tuple(cells))
            clone.__kwdefaults__ = keyword_defaults
            for name in ("__qualname__", "__module__", "__doc__", "__annotations__"):
                setattr(clone, name, getattr(value, name))
            vars(clone).update(vars(value))
            return clone
        if type(value) is memoryview:
            return _copy_of_view(value)
        if kind is Kind.OPAQUE or kind is Kind.RANDOM:
            with suppress(Exception):  # Then it is a client after all.
                return value.copy() if is_hasher(type(value)) else copy.deepcopy(value)
        return value

    def _fill(self, original: Any, clone: Any) -> None:
        begin, cls = self._begin, type(original)
        if isinstance(original, dict | list | deque):
            base = _base_of(original)  # A subclass may refuse to be written to, or change what it is given.
            for key, member in base.items(original) if isinstance(original, dict) else enumerate(original):
                if type(member) not in SCALARS:
                    base.__setitem__(clone, key, begin(member))
            if cls is list:
                return
            if isinstance(original, dict) and not _are_scalars(map(type, original)):
                self._replace_keys(clone, base)
            if cls is dict:
                return
        elif isinstance(original, set):
            if not _are_scalars(map(type, original)):
                set.clear(clone)
                set.update(clone, map(begin, original))
        elif isinstance(original, CellType):
            for contents in parts(original):
                clone.cell_contents = begin(contents)
            return
        elif kind_of(cls) in (Kind.ARRAY, Kind.FRAME):
            return self._fill_cells(original, clone)
        inside = attributes(original)
        if kind_of(cls) is Kind.OBJECT:  # Its shallow copy has the scalars already.
            inside = {name: member for name, member in inside.items() if type(member) not in SCALARS}
        _set_attributes(clone, {name: begin(member) for name, member in inside.items()})

    def _replace_keys(self, clone: Any, base: Any) -> None:
        pairs = [(self._begin(key), member) for key, member in base.items(clone)]
        base.clear(clone)
        for key, member in pairs:
            base.__setitem__(clone, key, member)

    def _fill_cells(self, original: Any, clone: Any) -> None:
        if kind_of(type(original)) is Kind.ARRAY:
            if parts(original):
                cells = clone.reshape(-1)  # A copy is contiguous, so this is a view.
                for at, cell in enumerate(original.flat):
                    cells[at] = self._begin(cell)
            return
        for at, column in object_columns(original):
            self._fill_cells(column, cells := column.copy())
            if clone.ndim == 1:
                clone.iloc[:] = cells
            else:
                clone.isetitem(at, cells)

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
            if type(original) is not tuple:
                self._unfilled.append((original, clone))
            path.pop()
            if not path:
                return clone
            path[-1][1].append(clone)

    def _is_uncopied_tuple(self, value: Any) -> bool:
        if not isinstance(value, tuple) or id(value) in self._copies or not is_data(value.__class__):
            return False
        return self._stand_in(value) is COPY


def _base_of(container: Any) -> Any:
    if isinstance(container, dict):
        return OrderedDict if isinstance(container, OrderedDict) else dict
    return list if isinstance(container, list) else deque


def _copy_of_container(value: Any) -> Any:
    try:
        return copy.copy(value)
    except Exception:  # It is filled through its own methods, and they may refuse.
        if not isinstance(value, dict | list):
            raise
    base = _base_of(value)
    clone = base.__new__(type(value))
    if base is list:
        list.extend(clone, value)
    else:
        for key, member in base.items(value):
            base.__setitem__(clone, key, member)
    return clone


def _set_attributes(clone: Any, values: dict[str, Any]) -> None:
    """No code of the object's own runs."""
    if not has_slots(type(clone)):
        if values:
            vars(clone).update(values)
        return
    for name, member in values.items():
        if type(slot := getattr(type(clone), name, None)) is MemberDescriptorType:
            slot.__set__(clone, member)
        else:
            vars(clone)[name] = member


def _copy_of_view(view: Any) -> memoryview:
    if type(view.obj) is bytes:
        return view[:] if view.ndim else view  # type: ignore[no-any-return]
    clone: Any = memoryview(view.tobytes() if view.readonly else bytearray(view))
    return clone.cast(view.format.lstrip("@=<"), view.shape) if view.nbytes else clone  # type: ignore[no-any-return]
