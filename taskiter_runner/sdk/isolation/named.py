"""
The objects that a task's code knows by name, and that are equal only to themselves.

In ``if region == EUROPE``, a copy would silently be another region. So these are globals, and are not copied.

The same search finds the code that can tell a container from its read-only twin.
"""

from __future__ import annotations

import dis
import gc
import site
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

from taskiter_runner.sdk.isolation.kinds import is_hook, is_told_by_identity

objects: dict[int, Any] = {}
"""By id. Those of the task that this process runs."""

_MOST_SEEN = 5000
_MOST_MEMBERS = 1000
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_TYPES = {"list": list, "dict": dict, "set": set}
_HEAP_CHANGES = ("heappush", "heappop", "heappushpop", "heapreplace", "heapify")


@dataclass
class PlainUses:
    """Where a twin won't do, so that each item needs a copy whatever the size."""

    types: set[type] = field(default_factory=set)
    """Those asked for as in ``type(rows) is list``."""
    heaps: set[str] = field(default_factory=set)
    """The variables given to ``heapq``, which goes round a list's methods."""

    def types_in(self, argument: str) -> set[type]:
        return self.types | {list} if argument in self.heaps else self.types

    def _note(self, code: CodeType) -> None:
        steps = [each for each in dis.get_instructions(code) if each.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
        for step, following in pairwise(steps):
            if step.opname == "LOAD_GLOBAL" and step.argval in _TYPES and following.opname == "IS_OP":
                self.types.add(_TYPES[step.argval])
            elif step.argval in _HEAP_CHANGES and following.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
                self.heaps.add(following.argval if isinstance(following.argval, str) else following.argval[0])
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self._note(constant)


def find_in(*code: Any) -> PlainUses:
    """Follow the names in these functions and classes. Those in installed packages are left out."""
    waiting: list[tuple[Any, frozenset[str]]] = [(each, frozenset()) for each in code]
    seen, uses = set(), PlainUses()
    for value, names in waiting:  # It grows meanwhile.
        if (key := (id(value), names if isinstance(value, ModuleType) else None)) in seen:
            continue
        seen.add(key)
        found: Any = ()
        if type(value) is FunctionType:
            found = [getattr(value, "__wrapped__", None)]
            if not value.__code__.co_filename.startswith(_INSTALLED):
                uses._note(value.__code__)
                used = list(_names_in(value.__code__))
                names = frozenset(name for name, _ in used)
                found += [value.__globals__.get(name) for name, is_global in used if is_global]
                found += gc.get_referents(*value.__closure__ or ())
        elif issubclass(type(value), ModuleType):
            found = map(vars(value).get, names)
        elif issubclass(type(value), type):
            found = [*vars(value).values(), *value.__bases__] if _has_own_code(value) else ()
        elif type(value) in (dict, list, tuple, set, frozenset):
            found = islice(chain.from_iterable(value.items()) if type(value) is dict else value, _MOST_MEMBERS)
        elif type(value) in (staticmethod, classmethod):
            found = [value.__func__]
        elif is_told_by_identity(value) and not is_hook(value):
            objects[id(value)] = value
        if len(seen) < _MOST_SEEN:
            waiting += [(each, names) for each in found if each is not None and type(each) not in (str, int, float)]
    return uses


def _has_own_code(cls: Any) -> bool:
    files = [each.__code__.co_filename for each in vars(cls).values() if type(each) is FunctionType]
    return not any(file.startswith(_INSTALLED) for file in files)


def _names_in(code: CodeType) -> Iterator[tuple[str, bool]]:
    """Each with whether it is a global's. Any other may be that of a module's attribute."""
    for each in dis.get_instructions(code):
        if each.opcode in dis.hasname:
            yield each.argval, each.opname == "LOAD_GLOBAL"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
