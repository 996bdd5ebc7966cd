"""One named touchpoint with Airflow, and how it is checked and applied."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal

import wrapt

from taskiter_runner.sdk import features
from taskiter_runner.sdk.features import ITERATION, SUPPORTED_VERSIONS, Feature


class Misfit(Exception):
    """The installed Airflow is not shaped the way a patch expects."""


@dataclass(frozen=True)
class Patch:
    """
    A row of the patch table.

    ``ours`` is imported when the patched function is first called, so that a process pays only for what it uses.
    For ``kind="wrap"`` it has wrapt's signature, ``(wrapped, instance, args, kwargs)``; for ``kind="add"`` it is a
    plain function that becomes a new method. ``kind="use"`` changes nothing: it checks a private name that the
    module ``ours`` calls. ``kind="change"`` checks one that the module ``ours`` changes, in a process that needs it.
    """

    name: str
    target: str
    """``module:function`` or ``module:Class.method``."""
    ours: str
    reason: str
    parameters: str = ""
    """The target's leading parameters, separated by spaces. A release may add more after them."""
    kind: Literal["wrap", "add", "use", "change"] = "wrap"
    versions: tuple[str, ...] | None = SUPPORTED_VERSIONS
    """The Airflow versions that the patch is for, such as ``3.3`` or ``3.4.0``; None for any, supported or not."""
    needed_for: Feature = field(kw_only=True)
    """What is lost if it does not fit."""

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def is_for_this_airflow(self) -> bool:
        return self.versions is None or not {features.airflow_version(), features.airflow_version(3)}.isdisjoint(
            self.versions
        )

    @property
    def is_for_a_provider(self) -> bool:
        return self.target.startswith("airflow.providers.")

    def check(self, module: ModuleType) -> None:
        """Raise `Misfit` unless the target is there with the expected parameters (or, for an addition, is not)."""
        owner, attribute = self._locate(module)
        if self.kind == "add":
            if hasattr(owner, attribute):
                raise Misfit(f"{self.target} exists already")
            return
        if not (hasattr(owner, attribute) or (self.kind == "use" and _instances_have(owner, attribute))):
            raise Misfit(f"{self.target} is missing")
        if expected := self.parameters.split():
            original = inspect.getattr_static(owner, attribute)
            found = list(inspect.signature(getattr(original, "__func__", original)).parameters)
            if found[: len(expected)] != expected:
                raise Misfit(f"{self.target} takes ({', '.join(found)}), not ({', '.join(expected)})")

    def apply(self, module: ModuleType) -> None:
        owner, attribute = self._locate(module)
        ours = _imported_on_first_call(self.ours)
        if self.kind == "add":
            ours.__name__ = ours.__qualname__ = attribute
            ours.__doc__ = self.reason
            setattr(owner, attribute, ours)
        elif self.kind == "wrap":

            def wrapper(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
                # Iteration's own rows stay at work after a misfit, so that stored results can still be read.
                if features.has_stepped_aside or (self.needed_for.misfit and self.needed_for is not ITERATION):
                    return wrapped(*args, **kwargs)
                return ours(wrapped, instance, args, kwargs)

            wrapt.wrap_function_wrapper(owner, attribute, wrapper)

    def _locate(self, module: ModuleType) -> tuple[Any, str]:
        *path, attribute = self.target.partition(":")[2].split(".")
        owner = module
        for name in path:
            if not hasattr(owner, name):
                raise Misfit(f"{self.module}:{'.'.join(path)} is missing")
            owner = getattr(owner, name)
        return owner, attribute


def _instances_have(owner: Any, attribute: str) -> bool:
    """Say whether a class declares the attribute as a field, or its constructor names it."""
    for cls in getattr(owner, "__mro__", ()):
        constructor = getattr(inspect.unwrap(vars(cls).get("__init__")), "__code__", None)
        if attribute in (*getattr(constructor, "co_names", ()), *inspect.get_annotations(cls)):
            return True
    return False


def _imported_on_first_call(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] | None = None

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal function
        if function is None:
            function = pkgutil.resolve_name(name)
        return function(*args, **kwargs)

    return call
