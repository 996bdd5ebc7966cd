"""Pickling between a task and its workers, such that an error arrives with its class, causes and traceback."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle

from taskiter_runner.core.errors import MOST_LINKED, Line, lines_of, message_of, traceback_of

_subclasses: Callable[[type], list[type]] = type.__subclasses__

_inherited: dict[int, type] = {}


def note_classes() -> None:
    """Call it before the fork. Both sides then mean the same by a class, even one that is defined in a function."""
    waiting: list[type] = [object]
    _inherited.clear()
    while waiting:
        new = [kind for kind in _subclasses(waiting.pop()) if id(kind) not in _inherited]
        _inherited.update((id(kind), kind) for kind in new)
        waiting += new


def dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if id(value) in _inherited:
            return _inherited_class, (id(value),)
        if value is _inherited_class:
            return NotImplemented
        if type(value).__name__ in ("CIMultiDictProxy", "MultiDictProxy"):  # aiohttp's headers.
            return type(value), (value.copy(),)
        return super().reducer_override(value)


def _inherited_class(identity: int) -> type:
    return _inherited[identity]


class PackedError(NamedTuple):
    """An error in parts that are pickled one by one, as most errors can't be pickled whole, or not faithfully."""

    kinds: list[bytes | None]
    """Its class and the bases of that."""
    name: str
    text: str
    whole: bytes | None
    """Only for a class that says how it is pickled."""
    arguments: list[tuple[bytes | None, str]]
    attributes: dict[str, tuple[bytes | None, str]]
    lines: list[Line]
    members: list[PackedError]
    cause: PackedError | None
    context: PackedError | None
    hides_context: bool

    @classmethod
    def of(cls, error: BaseException) -> PackedError:
        return _packed(error, iter(range(MOST_LINKED)))

    def unpack(self) -> BaseException:
        """What could not be pickled is there as its ``repr``."""
        error: BaseException = _loaded(self.whole) or self._rebuilt()
        error.__cause__ = self.cause.unpack() if self.cause else None
        error.__context__ = self.context.unpack() if self.context else None
        error.__suppress_context__ = self.hides_context
        return error.with_traceback(traceback_of(self.lines))

    def _rebuilt(self) -> BaseException:
        for kind in filter(None, map(_loaded, self.kinds)):
            with suppress(Exception):
                if kind.__name__ == self.name and message_of(error := self._instance_of(kind)) == self.text:
                    return error
            with suppress(Exception):
                return self._instance_of(_stand_in(kind, self.name, self.text))
        return RuntimeError(f"{self.name}: {self.text}")

    def _instance_of(self, kind: Any) -> BaseException:
        """Its own constructor is passed over, as that seldom takes the ``args`` that it leaves."""
        arguments = [_loaded(*each) for each in self.arguments]
        if self.members:
            arguments[1:] = [[member.unpack() for member in self.members]]
        base = _builtin_base(kind)
        error: BaseException = base.__new__(kind, *arguments)
        base.__init__(error, *arguments)
        for name, value in self.attributes.items():
            with suppress(AttributeError):
                object.__setattr__(error, name, _loaded(*value))
        return error


def _packed(error: BaseException, budget: Iterator[int]) -> PackedError:
    def linked(other: BaseException | None) -> PackedError | None:
        return None if other is None or next(budget, None) is None else _packed(other, budget)

    kind, base = type(error), _builtin_base(type(error))
    _, arguments, *state = base.__reduce__(error)
    own = object.__getstate__(error)
    attributes = {**(state[0] if state else {}), **(own[1] if isinstance(own, tuple) else {})}
    cause = linked(error.__cause__)
    members = []
    if isinstance(error, BaseExceptionGroup):
        arguments = [error.message]
        members = [linked(each) or _packed(each, budget) for each in error.exceptions[:MOST_LINKED]]
    return PackedError(
        kinds=[_dumped(each)[0] for each in kind.__mro__ if issubclass(each, BaseException)],
        name=kind.__name__,
        text=message_of(error),
        whole=None if kind.__reduce__ is base.__reduce__ or attributes or state else _dumped(error)[0],
        arguments=[_dumped(each) for each in arguments],
        attributes={name: _dumped(value) for name, value in attributes.items()},
        lines=lines_of(error),
        members=members,
        cause=cause,
        context=cause if error.__context__ is error.__cause__ else linked(error.__context__),
        hides_context=error.__suppress_context__,
    )


def _builtin_base(kind: type) -> Any:
    """The class that decides its layout: `OSError`, say, and not a `ValueError` that comes first among its bases."""
    builtin = [each for each in kind.__mro__ if each.__module__ == "builtins" and issubclass(each, BaseException)]
    return max(builtin, key=lambda each: each.__basicsize__)


def _stand_in(kind: type, name: str, text: str) -> type:
    return type(name, (kind,), {"__str__": lambda _: text, "__module__": kind.__module__})


def _dumped(value: Any) -> tuple[bytes | None, str]:
    """Return the pickle, and a text for the case that there is none or that it can't be loaded."""
    try:
        return dumps(value), object.__repr__(value)
    except Exception:
        return None, object.__repr__(value)


def _loaded(data: bytes | None, otherwise: Any = None) -> Any:
    try:
        return otherwise if data is None else pickle.loads(data)
    except Exception:
        return otherwise
