"""The pattern of an iterated task: a mapped operator that is in no Dag, from which each item's operator is made."""

from __future__ import annotations

import copy
import inspect
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import cache
from typing import Any

from airflow.sdk import BaseOperator
from airflow.sdk.bases.decorator import DecoratedMappedOperator, DecoratedOperator, _TaskDecorator, is_async_callable
from airflow.sdk.bases.operator import BaseAsyncOperator, get_merged_defaults
from airflow.sdk.definitions.mappedoperator import MappedOperator, OperatorPartial, validate_mapping_kwargs
from airflow.sdk.definitions.param import process_params

from taskiter_runner.patches.defining import DETACHED, OPTIONS, task_defaults
from taskiter_runner.sdk.constructor import BASE_PARAMETERS, IN_USE, BaseConstructor

Target = OperatorPartial | _TaskDecorator[Any, Any, Any]

_PYTHON_DECORATED = ("airflow.providers.standard.decorators.python", "_PythonDecoratedOperator")
_PYTHON_OPERATOR = ("airflow.providers.standard.operators.python", "PythonOperator")


class Pattern:
    """What `.expand()` makes of a target, with Airflow's own checks and defaults."""

    def __init__(self, target: Target, expand: Callable[[Any], Any]) -> None:
        given_defaults = task_defaults(target.kwargs)
        token = DETACHED.set(True)
        try:
            made = expand(target)
        finally:
            DETACHED.reset(token)
        self.mapped: MappedOperator = getattr(made, "operator", made)
        self.operator_class: type[BaseOperator] = self.mapped.operator_class
        self.is_decorated = isinstance(self.mapped, DecoratedMappedOperator)
        self._target = target
        given = self.mapped.partial_kwargs
        defaults, _ = get_merged_defaults(self.mapped.dag, self.mapped.task_group, None, given_defaults)
        self.options = {name: given.pop(name, defaults.get(name)) for name in OPTIONS}
        self.base_arguments = {name: value for name, value in given.items() if name in BASE_PARAMETERS}
        """What any operator takes: how the task is scheduled, its callbacks, its assets."""
        self.function_arguments: dict[str, Any] = given["op_kwargs"] if self.is_decorated else {}
        self.operator_arguments = {
            name: value
            for name, value in given.items()
            if name not in self.base_arguments and not (self.is_decorated and name in ("op_kwargs", "op_args"))
        }
        for name in ("is_setup", "is_teardown", "on_failure_fail_dagrun"):
            self.operator_arguments.pop(name, None)
        # A decorator's own arguments would be checked only when an item's operator is made.
        validate_mapping_kwargs(self.operator_class, "partial", self.operator_arguments)
        self.defaults = {
            name: value
            for name, value in defaults.items()
            if name not in {*given, *self.function_arguments, *BASE_PARAMETERS, *OPTIONS} and self._takes(name)
        }
        """What the operator will pick out of ``default_args`` by itself."""

    @property
    def function(self) -> Any:
        return getattr(self.mapped, "python_callable", None) or self.operator_arguments.get("python_callable")

    @property
    def is_plain_task(self) -> bool:
        """Whether this is ``@task`` itself, and no subclass of it."""
        return (self.operator_class.__module__, self.operator_class.__qualname__) == _PYTHON_DECORATED

    @property
    def seems_async(self) -> bool:
        """Whether its operators will run on the event loop, as far as can be told without one."""
        is_python = self.function is not None
        return only_awaits(self.operator_class) and (not is_python or bool(is_async_callable(self.function)))

    def check_names(self, names: Iterable[str]) -> None:
        arguments = dict.fromkeys(names)
        if isinstance(self._target, _TaskDecorator):
            self._target._validate_arg_names("partial", arguments)
        else:
            validate_mapping_kwargs(self.operator_class, "partial", arguments)

    def _takes(self, name: str) -> bool:
        if self.is_decorated and name in inspect.signature(self.function).parameters:
            return True
        constructors = (vars(cls).get("__init__") for cls in self.operator_class.__mro__)
        return any(name in getattr(each, "_BaseOperatorMeta__param_names", ()) for each in constructors)


class OperatorFactory:
    """Makes the items' operators. Any thread may use it."""

    def __init__(self, pattern: Pattern, node: BaseOperator, node_fields: Mapping[str, Any]) -> None:
        self._pattern = pattern
        self._node = node
        self._base = {**pattern.base_arguments, **node_fields}
        self._local = threading.local()
        self._constructor = BaseConstructor(pattern.operator_class)
        # Some constructors write an item's trigger arguments into the object that their class holds.
        self._one_at_a_time = threading.Lock() if pattern.mapped.start_trigger_args else nullcontext()

    def make(self, shared: dict[str, Any], function_shared: dict[str, Any], item: dict[str, Any]) -> BaseOperator:
        """The caller gives up all three mappings."""
        if (mapped := getattr(self._local, "mapped", None)) is None:
            mapped = self._local.mapped = copy.copy(self._pattern.mapped)
            mapped.upstream_task_ids = self._node.upstream_task_ids
            mapped.downstream_task_ids = self._node.downstream_task_ids
        arguments = {**self._base, **shared}
        if self._pattern.is_decorated:
            arguments.update(op_args=[], op_kwargs=function_shared)
            item = {"op_kwargs": item}
        _set(mapped, "partial_kwargs", arguments)
        _set(mapped, "params", copy.deepcopy(self._node.params) if self._node.params else {})
        with self._one_at_a_time:
            token = IN_USE.set(self._constructor)
            try:
                operator: BaseOperator = mapped.unmap(item)
            finally:
                IN_USE.reset(token)
            if operator.start_trigger_args:
                operator.start_trigger_args = copy.deepcopy(operator.start_trigger_args)
        return operator


def cloner(operator: BaseOperator) -> Callable[[], BaseOperator]:
    """Return a function that copies an operator whose own containers hold nothing to be copied."""
    state, kind = vars(operator), type(operator)
    containers = [name for name, value in state.items() if type(value) in (list, dict)]

    def clone() -> BaseOperator:
        made = object.__new__(kind)
        own = made.__dict__
        own.update(state)
        for name in containers:
            own[name] = own[name].copy()
        own["params"] = copy.deepcopy(operator.params) if operator.params else copy.copy(operator.params)
        return made

    return clone


def render(operator: BaseOperator, fields: list[str], context: Any, environment: Any, settled: set[int]) -> None:
    operator._do_render_template_fields(operator, fields, context, environment, settled)


@cache
def renders_its_own_way(operator_class: type[BaseOperator]) -> bool:
    methods = ("_do_render_template_fields", "render_template")
    return any(getattr(operator_class, name) is not getattr(BaseOperator, name) for name in methods)


def params_of(operator: BaseOperator, context: Any) -> dict[str, Any]:
    return process_params(context["dag"], operator, context["dag_run"].conf, suppress_exception=False)


@cache
def only_awaits(operator_class: type[BaseOperator]) -> bool:
    """Say whether, for an async instance, ``execute`` does nothing but run ``aexecute`` on a loop."""
    return issubclass(operator_class, BaseAsyncOperator) and all(
        cls in (BaseOperator, BaseAsyncOperator, DecoratedOperator)
        or (cls.__module__, cls.__qualname__) == _PYTHON_OPERATOR
        for cls in operator_class.__mro__
        if "execute" in vars(cls)
    )


_set = object.__setattr__
