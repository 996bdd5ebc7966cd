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
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import PurePath
from types import CodeType, ModuleType
from typing import Any

from taskiter_runner.core import callables
from taskiter_runner.core.canonical_text import Outline
from taskiter_runner.core.fingerprint import compiled
from taskiter_runner.inputs.calls import GeneratorCall
from taskiter_runner.inputs.fingerprinter import Fingerprinter
from taskiter_runner.inputs.resources import Supply

_NEVER_OWN = ("airflow", "taskiter_runner", *sys.stdlib_module_names)
_INSTALLED = {"site-packages", "dist-packages"}


def digests_of(roots: Iterable[Any]) -> dict[str, str]:
    """Return them by name. The package of a root counts as the user's even if it is installed."""
    roots = [inspect.unwrap(root) if inspect.isfunction(root) else root for root in roots]
    walk = _Walk({_package(getattr(root, "__module__", None)) for root in roots if callable(root)})
    walk.text(roots)  # For the code in them.
    return walk.finish()


class _Walk(Fingerprinter):
    """In a value's text, code stands by its name. What is the user's then waits for a digest of its own."""

    def __init__(self, packages: set[str]) -> None:
        super().__init__("name", lenient=True, takes_clients=True)
        self._packages = packages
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

    def _note(self, name: str, value: Any) -> None:
        self._found.setdefault(name, set()).add(self.digest(value))

    def _other(self, value: Any) -> Outline | str:
        if isinstance(value, Supply):
            value = value.resource
        if isinstance(value, GeneratorCall):
            return Outline(
                "call",
                [
                    (
                        inspect.unwrap(value.of),  # type: ignore[arg-type]
                        *value.arguments,
                    )
                ],
            )
        if value is os.environ:  # Airflow puts the run's id in it.
            return "environ"
        if isinstance(value, property | functools.cached_property | staticmethod | classmethod):
            return Outline("", [[getattr(value, name, None) for name in ("fget", "fset", "func", "__func__")]])
        self._meet(type(value))
        return super()._other(value)

    def _callable(self, value: Any) -> Outline | str:
        name, wrapped = callables.full_name(value), inspect.getattr_static(value, "__wrapped__", None)
        if isinstance(value, type):
            self._meet(value)
            return ascii(name)
        if inspect.isfunction(value):  # A library's may be a decorator's wrapper around the user's.
            inner = [] if self._meet(value) else list(filter(inspect.isfunction, _cells(value).values()))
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
        """What Python and base classes have added has a private name, or is a descriptor that stands by its type."""
        own = {name: each for name, each in vars(kind).items() if not _is_added(name, each)}
        fields = {
            name: getattr(each, "default", None) for name, each in vars(kind).get("__pydantic_fields__", {}).items()
        }
        return kind.__bases__, own, fields, {name: str(each) for name, each in inspect.get_annotations(kind).items()}

    def _of_function(self, function: Any) -> Any:
        codes, cells = list(_nested(function.__code__)), _cells(function)
        attributes = {name for code in codes for name in code.co_names}
        loaded = {each.argval for code in codes for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
        named = {name: function.__globals__[name] for name in loaded & function.__globals__.keys()} | cells
        self._note_values(named, attributes, set())
        for code in codes:
            self._note_imports(code, function.__globals__.get("__package__"))
        return compiled(function.__code__), function.__defaults__, function.__kwdefaults__

    def _note_values(self, named: dict[str, Any], attributes: set[str], modules: set[str]) -> None:
        """:param attributes: Those that may be taken from a module among them."""
        for name, value in named.items():
            if name.startswith("__"):  # Such as the path of its file, which differs between workers.
                self.text(value)
                continue
            self._note(name if callable(value) else f"the value of {name}", value)
            is_new = isinstance(value, ModuleType) and value.__name__ not in modules
            if is_new and self._is_own(value.__name__, vars(value).get("__file__")):
                taken = {each: vars(value)[each] for each in attributes & vars(value).keys()}
                self._note_values(taken, attributes, modules | {value.__name__})

    def _note_imports(self, code: CodeType, package: str | None) -> None:
        steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for level, taken, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError, SyntaxError, ValueError):  # An item that comes to it fails.
                    name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                    for each in (name, *(f"{name}.{member}" for member in taken.argval or ())):
                        self._note_module(each)

    def _note_module(self, name: str) -> None:
        for spec in _specs(name) if _package(name) not in _NEVER_OWN else ():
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


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        yield from _nested(each) if isinstance(each, CodeType) else ()


def _cells(function: Any) -> dict[str, Any]:
    return (callables.carried_by(function) or ({},))[0]  # type: ignore[no-any-return]


def _is_added(name: str, value: Any) -> bool:
    return (name.startswith("__") and not inspect.isfunction(value)) or name == "_abc_impl"


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]
