"""One named change to Airflow, and how it is checked and applied."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, NamedTuple

import wrapt


class Misfit(Exception):
    """The installed Airflow is not shaped the way a patch expects."""


class Patch(NamedTuple):
    """
    A row of the patch table.

    ``ours`` is imported when the patched function is first called, so that a process pays only for what it uses.
    For ``kind="wrap"`` it has wrapt's signature, ``(wrapped, instance, args, kwargs)``; for ``kind="add"`` it is a
    plain function that becomes a new method.
    """

    name: str
    target: str
    """``module:function`` or ``module:Class.method``."""
    ours: str
    reason: str
    parameters: str = ""
    """The target's leading parameters, separated by spaces. A release may add more after them."""
    kind: Literal["wrap", "add"] = "wrap"
    versions: tuple[str, ...] = ()
    """The Airflow minor versions that the patch is for; empty for every supported one."""

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    def check(self, module: ModuleType) -> None:
        """Raise `Misfit` unless the target is there with the expected parameters (or, for an addition, is not)."""
        owner, attribute = self._locate(module)
        if self.kind == "add":
            if hasattr(owner, attribute):
                raise Misfit(f"{self.target} exists already")
            return
        if not hasattr(owner, attribute):
            raise Misfit(f"{self.target} is missing")
        original = inspect.getattr_static(owner, attribute)
        found = list(inspect.signature(getattr(original, "__func__", original)).parameters)
        expected = self.parameters.split()
        if found[: len(expected)] != expected:
            raise Misfit(f"{self.target} takes ({', '.join(found)}), not ({', '.join(expected)})")

    def apply(self, module: ModuleType) -> None:
        owner, attribute = self._locate(module)
        ours = _imported_on_first_call(self.ours)
        if self.kind == "add":
            ours.__name__ = ours.__qualname__ = attribute
            ours.__doc__ = self.reason
            setattr(owner, attribute, ours)
        else:
            wrapt.wrap_function_wrapper(owner, attribute, ours)

    def _locate(self, module: ModuleType) -> tuple[Any, str]:
        class_name, _, attribute = self.target.partition(":")[2].rpartition(".")
        if class_name and not hasattr(module, class_name):
            raise Misfit(f"{self.module}:{class_name} is missing")
        return (getattr(module, class_name) if class_name else module), attribute


def _imported_on_first_call(name: str) -> Callable[..., Any]:
    function: Callable[..., Any] | None = None

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal function
        if function is None:
            function = pkgutil.resolve_name(name)
        return function(*args, **kwargs)

    return call
