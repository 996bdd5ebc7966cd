"""Letting a task group's function define its tasks as Airflow would, and then taking them out of the Dag."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow.sdk import BaseOperator, TaskGroup
from airflow.sdk.bases.decorator import DecoratedOperator, _TaskDecorator
from airflow.sdk.bases.operator import BaseOperatorMeta
from airflow.sdk.definitions._internal.mixins import DependencyMixin
from airflow.sdk.definitions._internal.setup_teardown import SetupTeardownContext
from airflow.sdk.definitions.xcom_arg import PlainXComArg

from taskiter_runner.sdk.constructor import INIT_KWARGS
from taskiter_runner.sdk.partials import IN_GROUP, OPTIONS

_NOT_FIELDS = ("upstream_task_ids", "downstream_task_ids", "task_group", "_dag", "_log", INIT_KWARGS)


class Watch(NamedTuple):
    copy: Callable[[dict[str, Any]], dict[str, Any]]
    """Copies an operator's arguments, which the function may go on to change for the next."""
    digest: Callable[[Any], str]


@dataclass
class Construction:
    """How an operator was made in the group's function."""

    arguments: dict[str, Any]
    fields: dict[str, tuple[Any, str]]
    """As its constructor left them, each with its digest."""
    digest: Callable[[Any], str]

    def assigned_since(self, operator: BaseOperator) -> dict[str, Any]:
        """Return the fields that have been set, or changed in place."""

        def is_changed(name: str, value: Any) -> bool:
            then, digest = self.fields.get(name, (self, ""))
            return value is not then or self.digest(value) != digest

        return {name: value for name, value in _fields_of(operator).items() if is_changed(name, value)}


@dataclass
class Definition:
    group: TaskGroup
    returned: Any = None
    constructions: dict[int, Construction] = field(default_factory=dict)
    """By the id of the operator."""
    outputs: list[PlainXComArg] = field(default_factory=list)
    """All references to a task's output that the function has made."""


def check_names(factory: Any, names: list[str]) -> None:
    factory._validate_arg_names("expand", {name: [] for name in names})


@contextmanager
def outside_setups() -> Iterator[None]:
    """Afterwards, a ``with`` of a setup and a teardown has forgotten the tasks that were made meanwhile."""
    noted = SetupTeardownContext.context_map
    before = {key: tasks.copy() for key, tasks in noted.items()}
    try:
        yield
    finally:
        noted.clear()
        noted.update(before)


def define(factory: Any, arguments: dict[str, Any], watch: Watch) -> Definition:
    """Run the group's function, with its tasks going into the Dag."""
    factory._task_group_created = True
    settings = {name: value for name, value in factory.tg_kwargs.items() if name not in OPTIONS}
    with (
        TaskGroup(**{**settings, "add_suffix_on_collision": True}) as group,
        _watching(made := Definition(group), watch),
    ):
        made.returned = factory.function(**arguments)
    return made


def target_like(operator: Any, made: Construction, *, by_name: bool) -> Any:
    """
    Return a ``partial()`` of an operator that has left the Dag, from which the same can be made again.

    :param by_name: Whether a decorated function may get all its arguments by name.
    """
    group = operator.task_group
    given = {**made.arguments, "task_id": operator.task_id.removeprefix(group.child_id(""))}
    given.update(dag=operator.dag, task_group=group)
    if by_name and isinstance(operator, DecoratedOperator) and "python_callable" in given:
        function, positional = given["python_callable"], given.get("op_args") or ()
        parameters = list(inspect.signature(function).parameters.values())[: len(positional)]
        named = {
            p.name: each for p, each in zip(parameters, positional, strict=False) if p.kind is p.POSITIONAL_OR_KEYWORD
        }
        if len(named) == len(positional):
            del given["python_callable"]
            given.update(op_args=[], op_kwargs={**named, **(given.get("op_kwargs") or {})})
            multiple_outputs = bool(given.pop("multiple_outputs", False))
            return _TaskDecorator(
                function=function, multiple_outputs=multiple_outputs, operator_class=type(operator), kwargs=given
            )
    return type(operator).partial(**given)


def remove_task(task: Any) -> None:
    """Its edges stay as they are."""
    del task.dag.task_dict[task.task_id], task.task_group.children[task.task_id]
    task.task_group.used_group_ids.discard(task.task_id)


def remove_group(group: Any) -> None:
    """Take it out of the Dag, with all that is in it and all that leads there. Inside, it stays whole."""
    dag, tasks = group.dag, list(group)
    groups = [group, *(each for each in group.get_task_group_dict().values() if each is not group)]
    gone = {task.task_id for task in tasks}
    gone.update(name for each in groups for name in (each.group_id, each.upstream_join_id, each.downstream_join_id))
    del group.parent_group.children[group.group_id]
    group.used_group_ids.difference_update(gone)
    for task in tasks:
        del dag.task_dict[task.task_id]
    for other in (*dag.tasks, *dag.task_group.get_task_group_dict().values()):
        for edges in ("upstream_task_ids", "downstream_task_ids", "upstream_group_ids", "downstream_group_ids"):
            getattr(other, edges, set()).difference_update(gone)
    for source, labels in list(dag.edge_info.items()):
        if labels := {target: label for target, label in labels.items() if gone.isdisjoint((source, target))}:
            dag.edge_info[source] = labels
        else:
            del dag.edge_info[source]


def dag_with(group: Any, dag: Any) -> Any:
    """Return a copy of the Dag in which a removed group's tasks find each other, as a branch has to."""
    whole = copy.copy(dag)
    root = copy.copy(dag.task_group)
    root.children = {**root.children, "": group}
    vars(whole).update(task_dict={**dag.task_dict, **{task.task_id: task for task in group}}, task_group=root)
    vars(whole).pop("task_group_dict", None)  # Airflow caches it.
    for task in group:
        vars(task)["_dag"] = whole
    return whole


class FormerTask(DependencyMixin):
    """What an operator that has become a step is to a Dag file that still holds it. Its edges are the whole group's."""

    def __init__(self) -> None:
        self.node: Any
        self.output: PlainXComArg

    @classmethod
    def replace(cls, operator: Any, node: Any, output: PlainXComArg) -> None:
        state = {"node": node, "output": output}
        object.__setattr__(operator, "__class__", cls)
        vars(operator).update(state)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{name} of a step can only be set inside the function of {self.node.task_id}")

    @property
    def roots(self) -> list[Any]:
        return [self.node]

    @property
    def leaves(self) -> list[Any]:
        return [self.node]

    def set_upstream(self, other: Any, edge_modifier: Any = None) -> None:
        self.node.set_upstream(other, edge_modifier)

    def set_downstream(self, other: Any, edge_modifier: Any = None) -> None:
        self.output.set_downstream(other, edge_modifier)

    def update_relative(self, other: Any, upstream: bool = True, edge_modifier: Any = None) -> None:
        self.output.update_relative(other, upstream, edge_modifier)


@contextmanager
def _watching(definition: Definition, watch: Watch) -> Iterator[None]:
    """An operator keeps no record of its caller's arguments, and would refuse our options among them."""
    meta: Any = BaseOperatorMeta
    reference: Any = PlainXComArg
    stock_call, stock_init = vars(meta).get("__call__"), reference.__init__
    make = meta.__call__

    def call(cls: Any, /, *args: Any, **given: Any) -> Any:
        is_ours = type(given.get("item_policy")).__module__ == "taskiter_runner.core.policy"
        options = [name for name in OPTIONS if is_ours or name == "task_concurrency"]
        arguments = watch.copy(given)
        operator = make(cls, *args, **{name: value for name, value in given.items() if name not in options})
        fields = {name: (value, watch.digest(value)) for name, value in _fields_of(operator).items()}
        definition.constructions[id(operator)] = Construction(arguments, fields, watch.digest)
        return operator

    def init(self: PlainXComArg, /, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        definition.outputs.append(self)

    token = IN_GROUP.set(True)
    meta.__call__, reference.__init__ = call, init
    try:
        yield
    finally:
        IN_GROUP.reset(token)
        reference.__init__ = stock_init
        del meta.__call__
        if stock_call:
            meta.__call__ = stock_call


def _fields_of(operator: BaseOperator) -> dict[str, Any]:
    return {name: value for name, value in vars(operator).items() if name not in _NOT_FIELDS}
