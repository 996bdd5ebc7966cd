"""Twins of containers, objects and arrays that read like their originals and refuse to be changed."""

from __future__ import annotations

import functools
import operator
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, NoReturn

from taskiter_runner.core.fingerprint import SCALARS
from taskiter_runner.sdk.isolation.kinds import Kind, is_hook, kind_of

Refuse = Callable[[], NoReturn]

_CONTAINERS = (list, dict, set, defaultdict, OrderedDict, Counter, deque)
_IN_PLACE = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "or", "and", "xor", "lshift", "rshift")
_CHANGES = (
    *("__setitem__", "__delitem__", *(f"__i{name}__" for name in _IN_PLACE)),
    *("append", "appendleft", "extend", "extendleft", "insert", "add", "update", "subtract", "clear"),
    *("pop", "popleft", "popitem", "remove", "discard", "sort", "reverse", "rotate", "move_to_end"),
    *("difference_update", "intersection_update", "symmetric_difference_update"),
    *("fill", "put", "partition", "resize", "setfield"),
)
_IMMUTABLE_TYPE = 1 << 8

_guarded: dict[int, Refuse] = {}
"""By the ids of objects."""


def can_guard(value: Any) -> bool:
    cls: Any = type(value)
    match kind_of(cls):
        case Kind.CONTAINER:
            return cls in _CONTAINERS and not getattr(value, "__dict__", None)
        case Kind.RECORD | Kind.OBJECT:
            return not cls.__flags__ & _IMMUTABLE_TYPE and not is_hook(value)
        case Kind.ARRAY:
            return cls.__module__ == "numpy" and cls.__name__ == "ndarray" and not value.dtype.hasobject
        case Kind.TUPLE:
            return True
    return cls is frozenset


class _EqualToBase(type):
    """For code that goes by a value's exact type, as in ``type(rows) == list`` or a driver's table of encoders."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__base__

    def __hash__(cls) -> int:
        return hash(cls.__base__)


class ReadOnly:
    """Makes the twins of one argument."""

    def __init__(self, refuse: Refuse) -> None:
        self._refuse = refuse
        self._classes: dict[type, Any] = {}
        self._objects: dict[int, Any] = {}
        weakref.finalize(self, _forget, self._objects)

    def empty_like(self, container: Any) -> Any:
        """Only `fill` can fill it."""
        base: Any = type(container)
        twin = base.__new__(self._class_for(base, _container_methods))
        if base is defaultdict:
            defaultdict.__init__(twin, container.default_factory)
        elif base is deque:
            deque.__init__(twin, (), container.maxlen)
        return twin

    def array_like(self, array: Any) -> Any:
        twin = array.view(self._class_for(type(array), _array_methods))
        twin.flags.writeable = False
        return twin

    def guard(self, twin: Any) -> None:
        """An object keeps its class, since a subclass would not be equal to it. The class asks which object it is."""
        cls: Any = type(twin)
        self._objects[id(twin)], _guarded[id(twin)] = twin, self._refuse
        for name in ("__setattr__", "__delattr__"):
            if getattr(own := vars(cls).get(name), "func", None) is not _unless_guarded:
                # Not a function, which would count as part of the class's code.
                type.__setattr__(cls, name, functools.partialmethod(_unless_guarded, cls, name, own))

    def _class_for(self, base: Any, methods: Callable[[Any, ReadOnly], dict[str, Any]]) -> Any:
        if base not in self._classes:
            # With its base's name, by which Airflow finds a serializer.
            names = {"__module__": base.__module__, "__slots__": ()}
            make = _EqualToBase if base in _CONTAINERS else type
            self._classes[base] = make(base.__name__, (base,), names | methods(base, self))
        return self._classes[base]


def fill(twin: Any, contents: Any) -> None:
    """:param contents: Pairs, for a dict."""
    base: Any = type(twin).__base__
    if base is OrderedDict:
        for key, member in contents:
            OrderedDict.__setitem__(twin, key, member)
    else:
        (dict.update if issubclass(base, dict) else set.update if base is set else base.extend)(twin, contents)


def _container_methods(base: Any, maker: ReadOnly) -> dict[str, Any]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        maker._refuse()

    def plain(self: Any) -> Any:
        if base is defaultdict:
            return defaultdict(self.default_factory, self)
        return deque(self, self.maxlen) if base is deque else base(self)

    def reduced(self: Any, protocol: int) -> Any:
        if base is list or base is dict:
            return (list, (), None, iter(self)) if base is list else (dict, (), None, None, iter(self.items()))
        return plain(self).__reduce_ex__(protocol)

    def missing(self: Any, key: Any) -> Any:
        """Looking a key up is reading. The default is not kept, so a change to it would be lost."""
        if self.default_factory is None:
            raise KeyError(key)
        if type(default := self.default_factory()) in _CONTAINERS and not default:
            return maker.empty_like(default)
        return default if kind_of(type(default)) is Kind.FIXED or default == () else refuse()

    methods: dict[str, Any] = {name: refuse for name in _CHANGES if hasattr(base, name)}
    methods |= {"copy": plain, "__copy__": plain, "__reduce_ex__": reduced, "__setattr__": refuse}
    methods["__new__"] = lambda _, *values, **named: base(*values, **named)  # For ``type(rows)(...)``.
    if base is set:
        methods["__repr__"] = lambda self: repr(plain(self))
    if base is defaultdict:
        methods["__missing__"] = missing
    return methods | _unless_no_change(base, maker._refuse)


def _unless_no_change(base: Any, refuse: Refuse) -> dict[str, Any]:
    """Return the methods that are often called to make sure of something, and allow them if it is so already."""

    def assign(self: Any, key: Any, new: Any) -> None:
        old = self[key] if key in self else refuse()
        if old is not new and not (type(old) is type(new) and type(new) in SCALARS and old == new):
            refuse()

    def update(self: Any, /, *pairs: Any, **named: Any) -> None:
        for key, new in dict(*pairs, **named).items():
            assign(self, key, new)

    def sort(self: Any, **options: Any) -> None:
        if any(map(operator.is_not, self, sorted(self, **options))):
            refuse()

    if base is set:
        return {
            "add": lambda self, member: None if member in self else refuse(),
            "discard": lambda self, member: refuse() if member in self else None,
        }
    if not issubclass(base, dict):
        return {"sort": sort} if base is list else {}
    methods: dict[str, Any] = {
        "__setitem__": assign,
        "setdefault": lambda self, key, default=None: self[key] if key in self else refuse(),
        "pop": lambda self, key, *default: refuse() if key in self else dict.pop(self, key, *default),
    }
    return methods if base is Counter else methods | {"update": update}


def _array_methods(base: Any, maker: ReadOnly) -> dict[str, Any]:
    """What NumPy derives from a twin may be of its class too, and is read-only only if it is a view."""

    def checked(name: str) -> Any:
        def change(self: Any, *values: Any, **named: Any) -> Any:
            return getattr(base, name)(self, *values, **named) if self.flags.writeable else maker._refuse()

        return change

    def wrap(self: Any, result: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return result[()] if return_scalar or not result.ndim else result

    return {name: checked(name) for name in _CHANGES if hasattr(base, name)} | {
        "copy": lambda self, *order, **named: self.view(base).copy(*order, **named),
        "__array_wrap__": wrap,
        "__reduce_ex__": lambda self, protocol: self.view(base).copy().__reduce_ex__(protocol),
        "__repr__": lambda self: repr(self.view(base)),
    }


def _unless_guarded(self: Any, cls: Any, method: str, own: Any, *values: Any) -> None:
    if refuse := _guarded.get(id(self)):
        refuse()
    (getattr(super(cls, self), method) if own is None else own.__get__(self, cls))(*values)


def _forget(objects: dict[int, Any]) -> None:
    for identity in objects:
        del _guarded[identity]
