"""The pattern of an iterated task: a mapped operator that is in no Dag, from which each item's operator is made."""

from __future__ import annotations

import copy
import inspect
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from typing import Any, Self

from airflow.sdk import BaseOperator
from airflow.sdk.bases.decorator import DecoratedMappedOperator, DecoratedOperator, _TaskDecorator, is_async_callable
from airflow.sdk.bases.operator import BaseAsyncOperator, get_merged_defaults
from airflow.sdk.definitions.mappedoperator import MappedOperator, OperatorPartial, validate_mapping_kwargs
from airflow.sdk.definitions.param import process_params

from taskiter_runner.sdk import features
from taskiter_runner.sdk.constructor import BASE_PARAMETERS, IN_USE, BaseConstructor
from taskiter_runner.sdk.partials import DETACHED, OPTIONS, task_defaults
from taskiter_runner.sdk.unmapping import Unmapping

Target = OperatorPartial | _TaskDecorator[Any, Any, Any]

_AS_GIVEN = "taskiter_as_given"
"""Among the operator's arguments: what the constructor gets for the fields that were assigned to."""

_MOST_UNMAPPINGS = 256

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
        self.default_options = {name: defaults.get(name) for name in OPTIONS}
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
        self.assigned: tuple[str, ...] = ()
        """Which of `operator_arguments` are set on each operator after its constructor has run."""

    @property
    def partial_arguments(self) -> dict[str, Any]:
        """The operator's own arguments, as a mapped task has them in ``partial_kwargs``."""
        return self.operator_arguments | ({"op_kwargs": self.function_arguments} if self.is_decorated else {})

    def with_partial_arguments(self, arguments: Mapping[str, Any]) -> Self:
        other = copy.copy(self)
        other.operator_arguments = dict(arguments)
        if self.is_decorated:
            other.function_arguments = dict(other.operator_arguments.pop("op_kwargs", None) or {})
        return other

    @property
    def given_arguments(self) -> dict[str, Any]:
        """The operator's own, as the Dag file has them."""
        return _without(self.operator_arguments, [_AS_GIVEN])

    def without_arguments(self, names: Collection[str]) -> Self:
        """Return it less some of the function's arguments, or if it has none, of the operator's."""
        other = copy.copy(self)
        if self.is_decorated:
            other.function_arguments = _without(self.function_arguments, names)
        else:
            other.operator_arguments = _without(self.operator_arguments, names)
            other.assigned = tuple(name for name in self.assigned if name not in names)
            if _AS_GIVEN in self.operator_arguments:
                other.operator_arguments[_AS_GIVEN] = _without(self.operator_arguments[_AS_GIVEN], names)
        return other

    def in_dag(self, dag: Any) -> Self:
        other = copy.copy(self)
        other.mapped = copy.copy(self.mapped)
        _set(other.mapped, "dag", dag)
        return other

    def with_fields_assigned(self, fields: Mapping[str, Any]) -> Self:
        other = self.with_partial_arguments({**self.partial_arguments, **fields})
        if "map_index_template" in fields:
            template = other.operator_arguments.pop("map_index_template")
            other.base_arguments = {**self.base_arguments, "map_index_template": template}
        other.assigned = tuple(name for name in fields if name in other.operator_arguments)
        if given := {name: self.operator_arguments[name] for name in fields if name in self.operator_arguments}:
            other.operator_arguments[_AS_GIVEN] = given
        return other

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """Those of the operator's constructors, less what any operator takes."""
        return _own_parameters(self.operator_class)

    def has_field(self, name: str) -> bool:
        return name in self.parameters or name in self.mapped.template_fields or name in self.operator_arguments

    @property
    def function(self) -> Any:
        return self.operator_arguments.get("python_callable") or getattr(self.mapped, "python_callable", None)

    @property
    def is_plain_task(self) -> bool:
        """Whether this is ``@task`` itself, and no subclass of it, with keyword arguments only."""
        kind = self.operator_class
        is_python = (kind.__module__, kind.__qualname__) == _PYTHON_DECORATED
        return is_python and self.is_decorated and "op_args" not in self.assigned

    @property
    def seems_async(self) -> bool:
        """Whether its operators will run on the event loop, as far as can be told without one."""
        is_python = self.function is not None
        return only_awaits(self.operator_class) and (not is_python or bool(is_async_callable(self.function)))

    def check_names(self, names: Iterable[str]) -> None:
        arguments = dict.fromkeys(names)
        if isinstance(self._target, _TaskDecorator):
            self._target.override(op_kwargs={}).partial(**arguments)
        else:
            validate_mapping_kwargs(self.operator_class, "partial", arguments)

    def _takes(self, name: str) -> bool:
        if self.is_decorated and name in inspect.signature(self.function).parameters:
            return True
        return name in self.parameters


class OperatorFactory:
    """
    Makes the items' operators. Any thread may use it.

    :param shares_constructor: Whether to do once what is the same for all operators. If not, Airflow makes each whole.
    """

    def __init__(
        self, pattern: Pattern, node: BaseOperator, node_fields: Mapping[str, Any], *, shares_constructor: bool = True
    ) -> None:
        shares_constructor = shares_constructor and features.works(features.QUICK_OPERATORS)
        self._pattern = pattern
        self._node = node
        self._base = {**pattern.base_arguments, **node_fields}
        self._local = threading.local()
        self._constructor = BaseConstructor(pattern.operator_class) if shares_constructor else None
        self._unmappings: dict[tuple[str, ...], Unmapping | None] = {}
        """By the names of an item's arguments."""
        self._most_unmappings = _MOST_UNMAPPINGS if shares_constructor and not pattern.is_decorated else 0
        # Some constructors write an item's trigger arguments into the object that their class holds.
        self._one_at_a_time = threading.Lock() if pattern.mapped.start_trigger_args else None

    def make(self, shared: dict[str, Any], function_shared: dict[str, Any], item: dict[str, Any]) -> BaseOperator:
        """The caller gives up all three mappings."""
        if self._one_at_a_time is None:
            return self._make(shared, function_shared, item)
        with self._one_at_a_time:
            return self._make(shared, function_shared, item)

    def _make(self, shared: dict[str, Any], function_shared: dict[str, Any], item: dict[str, Any]) -> BaseOperator:
        assigned = {}
        for name in self._pattern.assigned:
            assigned[name] = shared.pop(name)
        shared.update(shared.pop(_AS_GIVEN, ()))
        if self._pattern.is_decorated:
            shared.update(op_args=[], op_kwargs=function_shared)
            item = {"op_kwargs": item}
        token = IN_USE.set(self._constructor)
        try:
            unmapping = self._unmappings.get(tuple(item))
            operator = self._unmap(shared, item) if unmapping is None else unmapping.make(shared, item)
        finally:
            IN_USE.reset(token)
        for name, value in assigned.items():
            if name not in item:
                setattr(operator, name, value)
        if operator.start_trigger_args:
            operator.start_trigger_args = copy.deepcopy(operator.start_trigger_args)
        return operator

    def _unmap(self, shared: dict[str, Any], item: dict[str, Any]) -> BaseOperator:
        if (mapped := getattr(self._local, "mapped", None)) is None:
            mapped = self._local.mapped = copy.copy(self._pattern.mapped)
            mapped.upstream_task_ids = self._node.upstream_task_ids
            mapped.downstream_task_ids = self._node.downstream_task_ids
            if self._pattern.is_decorated:
                _set(mapped, "multiple_outputs", self._node.multiple_outputs)
        _set(mapped, "partial_kwargs", {**self._base, **shared})
        _set(mapped, "params", copy.deepcopy(self._node.params) if self._node.params else {})
        operator: BaseOperator = mapped.unmap(item)
        if len(self._unmappings) < self._most_unmappings and (names := tuple(item)) not in self._unmappings:
            self._unmappings[names] = Unmapping.like(operator, mapped, item, [*shared, *item])
        return operator


@cache
def _own_parameters(operator_class: type[BaseOperator]) -> dict[str, inspect.Parameter]:
    operators = [cls for cls in reversed(operator_class.__mro__) if issubclass(cls, BaseOperator)]
    return {
        name: parameter
        for cls in operators
        for name, parameter in inspect.signature(cls.__init__).parameters.items()
        if name not in ("self", *BASE_PARAMETERS)
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def _without(arguments: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in names}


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
    if not features.works(features.QUICK_RENDERING):
        return True
    methods = ("_do_render_template_fields", "render_template", "_render")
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
