"""Pickling between a task and its workers, such that an error arrives with its class, causes and traceback."""

from __future__ import annotations

import gc
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle

from taskiter_runner.core.errors import MOST_LINKED, Line, lines_of, message_of, traceback_of

_subclasses: Callable[[type], list[type]] = type.__subclasses__

ClassNames = dict[str, list[int]]
"""By their name, the numbers of the classes that can't be imported, in the order in which they were made."""

_classes: dict[int, type] = {}
"""Those that both sides have, by a number that they agree on."""
_numbers: dict[int, int] = {}
"""By the id of each of these."""


def note_classes() -> None:
    """Call it before the fork. Both sides then mean the same by a class, even one that is defined in a function."""
    _agree_on(_all_classes())


def name_classes(dag: object) -> ClassNames:
    """The same for workers that make their own classes, and then call `match_classes` with this."""
    local = _local_classes(dag)
    _agree_on({id(kind): kind for kinds in local.values() for kind in kinds})
    return {name: list(map(id, kinds)) for name, kinds in local.items()}


def match_classes(names: ClassNames, dag: object) -> None:
    local = _local_classes(dag)
    alike = [(names[name], kinds) for name, kinds in local.items() if len(names.get(name, ())) == len(kinds)]
    _agree_on({number: kind for each in alike for number, kind in zip(*each, strict=True)})


def _agree_on(classes: dict[int, type]) -> None:
    global _classes, _numbers
    _classes, _numbers = classes, {id(kind): number for number, kind in classes.items()}


def _all_classes() -> dict[int, type]:
    waiting: list[type] = [object]
    found: dict[int, type] = {}
    while waiting:
        new = [kind for kind in _subclasses(waiting.pop()) if id(kind) not in found]
        found.update((id(kind), kind) for kind in new)
        waiting += new
    return found


def _local_classes(dag: object) -> dict[str, list[type]]:
    """
    Those that pickling would copy, so that the other side would not know them for its own.

    A factory of Dags makes several of one name. Only this Dag's count, as one side may have freed the others.
    """
    found: dict[str, list[type]] = {}
    for kind in _all_classes().values():
        if name := _local_name(kind):
            found.setdefault(name, []).append(kind)
    used = _reachable_from(dag)
    return {name: [kind for kind in kinds if id(kind) in used] or kinds for name, kinds in found.items()}


def _local_name(kind: type) -> str | None:
    module = vars(kind).get("__module__")
    is_local = isinstance(module, str) and not _is_found_in(sys.modules.get(module), kind)
    return f"{module}.{kind.__qualname__}" if is_local else None


def _reachable_from(root: object) -> set[int]:
    """Return ids, leaving out what is reached only through a module or an importable class."""
    modules = [*sys.modules.values()]
    seen = {id(sys.modules), *map(id, modules), *(id(getattr(each, "__dict__", None)) for each in modules)}
    waiting = [root]
    while waiting:
        for part in filter(gc.is_tracked, gc.get_referents(waiting.pop())):
            if id(part) not in seen:
                seen.add(id(part))
                if not issubclass(type(part), type) or _local_name(part):
                    waiting.append(part)
    return seen


def _is_found_in(holder: object, kind: type) -> bool:
    for part in kind.__qualname__.split("."):
        holder = getattr(holder, "__dict__", {}).get(part)  # Asking a lazy module would import more.
    return holder is kind


def dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if id(value) in _numbers:
            return _agreed_class, (_numbers[id(value)], value.__qualname__)
        if value is _agreed_class:
            return NotImplemented
        if type(value).__name__ in ("CIMultiDictProxy", "MultiDictProxy"):  # aiohttp's headers.
            return type(value), (value.copy(),)
        return super().reducer_override(value)


def _agreed_class(number: int, name: str) -> type:
    if number not in _classes:
        raise TypeError(f"parsing the Dag file gave this worker no class {name}; define it at the top of a module")
    return _classes[number]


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
