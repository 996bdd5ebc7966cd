"""
The wrapped operator's own fields, as attributes of its node, for cluster policies and whatever else reads a task.

They behave as on a task that doesn't iterate. A field reads as the operator's constructor leaves it, and what is
assigned, or changed in place, is put on each item's operator once that is constructed. An item's own argument wins.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from airflow.sdk import BaseOperator

from taskiter_runner.inputs.fingerprinter import Fingerprinter
from taskiter_runner.inputs.items import Product
from taskiter_runner.items.recipe import Recipe
from taskiter_runner.sdk.isolation import private_copy
from taskiter_runner.sdk.pattern import OperatorFactory

_NOT_THE_NODES = frozenset({"end_from_trigger"})
"""Airflow would take it to mean that the task ends in the triggerer, and refuse the Dag if there are listeners."""


class OperatorFields:
    """Remembers what was read, in order to tell later whether it was changed in place."""

    def __init__(self) -> None:
        self._read: dict[str, tuple[Any, str]] = {}

    def read(self, name: str, recipe: Recipe, node: BaseOperator) -> Any:
        """Raises `AttributeError` if the operator has no such field."""
        pattern = recipe.pattern
        if name == "python_callable" and pattern.function:
            return pattern.function
        if name not in self._read:
            if name in _NOT_THE_NODES or not pattern.has_field(name):
                return _class_constant(pattern.operator_class, name)
            value = _as_constructed(name, recipe, node)
            self._read[name] = value, _digest(value)
        return self._read[name][0]

    def changed(self) -> dict[str, Any]:
        return {name: value for name, (value, digest) in self._read.items() if _digest(value) != digest}


def _as_constructed(name: str, recipe: Recipe, node: BaseOperator) -> Any:
    pattern = recipe.pattern
    if name == "op_kwargs" and pattern.is_decorated:
        return private_copy(pattern.function_arguments)
    given = {**pattern.defaults, **pattern.operator_arguments}
    if callable(given.get(name)):  # Such as a declared model, which Airflow reads at the start of every task.
        return given[name]
    with suppress(Exception):  # A constructor may refuse the blanks.
        arguments = private_copy({**pattern.operator_arguments, "default_args": pattern.defaults})
        factory = OperatorFactory(pattern, node, {}, shares_constructor=False)
        return getattr(factory.make(arguments, private_copy(pattern.function_arguments), _blanks(recipe)), name)
    if name in given:
        return private_copy(given[name])
    parameter = pattern.parameters.get(name)
    return "" if parameter is None or parameter.default is parameter.empty else private_copy(parameter.default)


def _blanks(recipe: Recipe) -> dict[str, str]:
    """Stand in for the required arguments that only an item has."""
    pattern = recipe.pattern
    parameters: Mapping[str, inspect.Parameter] = pattern.parameters
    given = {*pattern.defaults, *pattern.operator_arguments}
    if pattern.is_decorated:
        parameters, given = inspect.signature(pattern.function).parameters, {*given, *pattern.function_arguments}
    return {
        name: ""
        for name, each in parameters.items()
        if each.default is each.empty
        and each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        and name not in given
        and (not isinstance(recipe.inputs, Product) or name in recipe.inputs.value)
    }


def _class_constant(operator_class: type, name: str) -> Any:
    """Methods and properties are left out: they are for an operator that has its item."""
    value = inspect.getattr_static(operator_class, name)
    if name in _NOT_THE_NODES or hasattr(type(value), "__get__"):
        raise AttributeError(name)
    return value


def _digest(value: Any) -> str:
    return Fingerprinter("name", lenient=True).digest(value)
