"""
Digests of the user's code behind some callables: their own, and that of the functions, classes and values they name.

A library counts by name only, so that upgrading one runs nothing again. A module that a function imports as it runs
counts as a whole, with those that it imports, and is read without being imported.
"""

from __future__ import annotations

import dis
import functools
import importlib.util
import inspect
import os
import re
import sys
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from itertools import pairwise
from pathlib import PurePath
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from taskiter_runner.core import callables
from taskiter_runner.core.canonical_text import Outline, text_of
from taskiter_runner.core.fingerprint import compiled, name_of
from taskiter_runner.inputs.calls import GeneratorCall
from taskiter_runner.inputs.fingerprinter import Fingerprinter
from taskiter_runner.inputs.resources import Supply

_NEVER_OWN = ("airflow", "taskiter_runner", *sys.stdlib_module_names)
_OF_AN_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_INSTALLED = {"site-packages", "dist-packages"}


class Code(NamedTuple):
    digests: dict[str, str]
    """By what a message calls each part."""
    texts: set[str]
    """Those that are written in its functions."""
    words: set[str]
    """The names and texts in each helper that asks for the context, and so may keep what it finds for other items."""


def behind(roots: Sequence[Any]) -> Code:
    """The package of a root counts as the user's even if it is installed."""
    plain = [inspect.unwrap(root) for root in roots if inspect.isfunction(root) or isinstance(root, type)]
    walk = _Walk(plain)
    walk.text(roots)  # For the code in them.
    return Code(walk.finish(), walk.texts, walk.words)


class _Walk(Fingerprinter):
    """In a value's text, code stands by its name. What is the user's then waits for a digest of its own."""

    def __init__(self, roots: list[Any]) -> None:
        super().__init__("name", lenient=True, takes_clients=True)
        self.texts: set[str] = set()
        self.words: set[str] = set()
        self._roots = roots
        self._packages = {_package(root.__module__) for root in roots}
        self._met: dict[int, Any] = {}
        self._waiting: list[Any] = []
        self._imported: set[str] = set()
        self._found: dict[str, set[str]] = {}
        """Two functions may have one name, as lambdas do."""

    def finish(self) -> dict[str, str]:
        while self._waiting:
            code = self._waiting.pop()
            described = self._of_class(code) if isinstance(code, type) else self._of_function(code)
            self._note(f"the code of {code.__name__}", described)
        return {name: self.digest(digests)[:12] for name, digests in self._found.items()}

    def text(self, value: Any) -> str:
        try:
            return text_of(value, self._outline)
        except RecursionError:
            return name_of(type(value))

    def _outline(self, value: Any) -> Outline | str:
        """Code may depend on a dict's order, as for that of columns."""
        return Outline("{", [[*value], [*value.values()]], "}") if type(value) is dict else super()._outline(value)

    def _note(self, name: str, value: Any) -> None:
        self._found.setdefault(name, set()).add(self.digest(value))

    def _other(self, value: Any) -> Outline | str:
        if isinstance(value, Supply):
            value = value.resource
        if isinstance(value, GeneratorCall):
            return Outline("call", [(value.of, *value.arguments, getattr(value, "callables", ()))])
        if value is os.environ:  # Airflow puts the run's id in it.
            return "environ"
        if isinstance(value, ModuleType):
            self._note_module(value.__name__)
        elif (parts := _parts_of(value)) is not None:
            return Outline(name_of(type(value)), [parts])
        self._meet(type(value))
        return super()._other(value)

    def _callable(self, value: Any) -> Outline | str:
        name, wrapped = callables.full_name(value), inspect.getattr_static(value, "__wrapped__", None)
        if isinstance(value, type):
            self._meet(value)
            return ascii(name)
        if inspect.isfunction(value):  # A library's may be a decorator's wrapper around the user's.
            held = [*_cells(value).values(), *getattr(value, "registry", {}).values()]  # As singledispatch has one.
            inner = [] if self._meet(value) else list(filter(inspect.isfunction, held))
            return Outline(ascii(name), [(compiled(value.__code__) if id(value) in self._met else inner, wrapped)])
        if (data := callables.carried_by(value)) is not None or wrapped is not None:
            return Outline(ascii(name), [(data, wrapped)])
        return Outline(ascii(callables.full_name(type(value))), [self._reduced(value)])

    def _meet(self, code: Any) -> bool:
        """Say whether a function or a class is the user's."""
        module = vars(sys.modules.get(code.__module__, code)) if isinstance(code, type) else code.__globals__
        if not self._is_own(module.get("__name__", code.__module__), module.get("__file__", "")):
            return False
        if id(code) not in self._met:
            self._met[id(code)] = code
            self._waiting.append(code)
        return True

    def _is_own(self, module: str | None, path: str | None) -> bool:
        is_installed = not _INSTALLED.isdisjoint(PurePath(path or "").parts)
        return _package(module) not in _NEVER_OWN and (_package(module) in self._packages or not is_installed)

    def _of_class(self, kind: type) -> Any:
        own = {name: each for name, each in vars(kind).items() if not _is_added(name, each)}
        types = _annotations(kind, vars(sys.modules.get(kind.__module__, kind)))
        return kind.__bases__, own, types, vars(kind).get("__pydantic_fields__"), kind.__doc__

    def _of_function(self, function: Any) -> Any:
        codes, names = list(_nested(function.__code__)), function.__globals__
        named, attributes = dict(_cells(function)), {name for code in codes for name in code.co_names}
        modules = dict[str, ModuleType]()
        for code in codes:
            for step, following in pairwise(_steps(code)):
                if step.opname == "LOAD_GLOBAL" and step.argval in names:
                    is_prefix = isinstance(names[step.argval], ModuleType) and following.opname in _OF_AN_ATTRIBUTE
                    (modules if is_prefix else named)[step.argval] = names[step.argval]
            self._note_imports(code, names.get("__package__"))
        self._note_values(named)
        for module in modules.values():
            self._note_attributes(module, attributes, set())
        texts = {each for code in codes for each in code.co_consts if isinstance(each, str)}
        self.texts |= texts
        if "get_current_context" in attributes and not any(function is root for root in self._roots):
            self.words |= texts | attributes
        defaults = function.__defaults__, function.__kwdefaults__
        return compiled(codes[0]), inspect.getargs(codes[0]), defaults, _annotations(function, names)

    def _note_values(self, named: dict[str, Any]) -> None:
        for name, value in named.items():
            if name.startswith("__"):  # Such as the path of its file, which differs between workers.
                self.text(value)
            else:
                self._note(name if callable(value) else f"the value of {name}", value)

    def _note_attributes(self, module: ModuleType, names: set[str], around: set[str]) -> None:
        """Of a module that is only asked for some of these, the others don't count."""
        if module.__name__ in around or not self._is_own(module.__name__, vars(module).get("__file__")):
            return
        taken = {name: vars(module)[name] for name in names & vars(module).keys()}
        for name in [name for name, each in taken.items() if isinstance(each, ModuleType)]:
            self._note_attributes(taken.pop(name), names, around | {module.__name__})
        self._note_values(taken)

    def _note_imports(self, code: CodeType, package: str | None) -> None:
        steps = _steps(code)
        for level, taken, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError, SyntaxError, ValueError):  # An item that comes to it fails.
                    name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                    for each in (name, *(f"{name}.{member}" for member in taken.argval or ())):
                        self._note_module(each)

    def _note_module(self, name: str) -> None:
        for spec in _specs(name) if _package(name) not in (*_NEVER_OWN, "__main__") else ():
            if not self._is_own(spec.name, spec.origin or next(iter(spec.submodule_search_locations or [""]))):
                return
            if spec.name not in self._imported and hasattr(spec.loader, "get_code"):
                self._imported.add(spec.name)
                if (code := spec.loader.get_code(spec.name)) is not None:  # type: ignore[union-attr]
                    self._note(f"the module {spec.name}", compiled(code))
                    for each in _nested(code):
                        self._note_imports(each, spec.parent)


def _specs(name: str) -> Iterator[ModuleSpec]:
    """Yield those of its packages and then its own, as far as they exist."""
    top, *below = name.split(".")
    spec = importlib.util.find_spec(top)
    while spec is not None:
        yield spec
        path = spec.submodule_search_locations
        spec = PathFinder.find_spec(f"{spec.name}.{below.pop(0)}", list(path)) if below and path else None


def _parts_of(value: Any) -> Any:
    """Return what counts of a descriptor, a type or a library's object whose state differs in each process, or None."""
    if isinstance(value, property | functools.cached_property | staticmethod | classmethod):
        return [getattr(value, name, None) for name in ("fget", "fset", "func", "__func__")]
    if (origin := typing.get_origin(value)) is not None:
        return str(origin) if origin in (typing.Union, typing.Literal) else origin, typing.get_args(value)
    if callables.is_a(value, "pydantic.fields.FieldInfo"):
        return {name: getattr(value, name, None) for name in value.__slots__ if not name.startswith("_")}
    if callables.is_a(value, "pydantic.type_adapter.TypeAdapter"):
        return [vars(value).get(name) for name in ("_type", "_config")]
    if _package(type(value).__module__) != "sqlalchemy" or isinstance(value, tuple) or callables.settings_of(value):
        return None
    is_sql = callables.is_a(
        value, "sqlalchemy.sql.elements.ClauseElement", "sqlalchemy.orm.attributes.QueryableAttribute"
    )
    columns = [getattr(value, "expression", value), *getattr(value, "columns", ())] if is_sql else []
    return [(str(each), repr(getattr(each, "type", None))) for each in columns]


def _annotations(owner: Any, names: Mapping[str, Any]) -> dict[str, Any]:
    """A library may validate by them. Of one that is a text, what it names counts too."""
    return {
        name: (each, [names.get(word) for word in re.findall(r"\w+", each)]) if isinstance(each, str) else each
        for name, each in inspect.get_annotations(owner).items()
    }


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        yield from _nested(each) if isinstance(each, CodeType) else ()


def _cells(function: Any) -> dict[str, Any]:
    return (callables.carried_by(function) or ({},))[0]  # type: ignore[no-any-return]


def _is_added(name: str, value: Any) -> bool:
    """Say whether Python or a base class has put it in a class."""
    return (name.startswith("__") and not inspect.isfunction(value) and name != "__tablename__") or name == "_abc_impl"


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]
