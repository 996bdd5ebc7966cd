"""From ``.iterate()`` on a task group to the one node that runs all its steps."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from airflow.sdk import BaseOperator, XComArg
from airflow.sdk.definitions.xcom_arg import PlainXComArg

from taskiter_runner.core.graph import RETURN_KEY
from taskiter_runner.core.policy import ItemPolicy, label_fields
from taskiter_runner.define import recipe as recipes
from taskiter_runner.define.operator import IteratedOperator
from taskiter_runner.define.steps import SHARED, changed_fields, steps_of
from taskiter_runner.inputs.calls import outputs_in
from taskiter_runner.inputs.fingerprinter import Fingerprinter
from taskiter_runner.inputs.items import Product, Rows
from taskiter_runner.inputs.step_values import ItemArgument, StepOutput, leaves_in, with_leaves
from taskiter_runner.items.recipe import Group, Recipe, Step
from taskiter_runner.sdk import groups
from taskiter_runner.sdk.groups import Definition, FormerTask
from taskiter_runner.sdk.partials import OPTIONS
from taskiter_runner.sdk.pattern import Pattern

_ONLY_FOR_STEPS = dict.fromkeys(
    (
        *("on_execute_callback", "on_success_callback", "on_skipped_callback", "pre_execute", "post_execute"),
        *("execution_timeout", "retry_policy", "map_index_template"),
        *("max_active_tis_per_dag", "max_active_tis_per_dagrun"),
    )
)


_WATCH = groups.Watch(
    copy=lambda arguments: with_leaves(arguments, lambda leaf: leaf),
    digest=lambda value: Fingerprinter("name", lenient=True).digest(value),
)


class TaskGroupOperator(BaseOperator):
    """What the node of an iterated task group passes for. It never runs."""

    custom_operator_name = "@task_group"


def define(factory: Any, inputs: Product | Rows, add: Callable[[Recipe], IteratedOperator]) -> Any:
    """
    Return what the group's function returns, with its outputs now those of all items.

    :param add: Makes the node and adds it to the Dag.
    """
    with groups.outside_setups():
        definition = groups.define(factory, factory.partial_kwargs | _item_arguments(factory, inputs), _WATCH)
        group, returned, tasks = definition.group, definition.returned, list(definition.group)
        steps, positions = steps_of(definition, _task_ids_in(inputs.value))
    inside = {step.node.task_id for step in steps}
    is_value = isinstance(returned, PlainXComArg) and returned.key == RETURN_KEY
    result = positions.get(id(returned.operator if is_value else returned))
    before = {step.name: step.node.upstream_task_ids - inside for step in steps}
    taken = [
        leaf
        for step in steps
        for leaf in leaves_in(step.node.taken)
        if not isinstance(leaf, ItemArgument) and inside.isdisjoint(_task_ids_in(leaf))
    ]
    fields = _fields(steps, result, before) | {
        name: factory.tg_kwargs[name] for name in OPTIONS if factory.tg_kwargs.get(name) is not None
    }
    groups.remove_group(group)
    for step in steps:
        step.node.downstream_task_ids = inside & step.node.downstream_task_ids
    pattern = _pattern(factory, definition, fields)
    node = add(recipes.checked(pattern, inputs, Group(tuple(steps), result, taken, factory.partial_kwargs, group)))
    node.set_upstream([node.dag.get_task(each) for each in sorted(set().union(*before.values()))])
    node.set_downstream([node.dag.get_task(each) for step in steps for each in sorted(step.children_outside)])
    names = {key: None if at == result else steps[at].name for key, at in positions.items()}
    for output in definition.outputs:
        if id(output.operator) in names:
            StepOutput.replace(output, node, names[id(output.operator)])
    for task in tasks:
        if not isinstance(task, IteratedOperator):
            StepOutput.replace(output := PlainXComArg(node), node, names[id(task)])
            FormerTask.replace(task, node, output)
    if result is not None:
        return returned if is_value else node
    return node if returned is None or returned is group else returned


def _item_arguments(factory: Any, inputs: Product | Rows) -> dict[str, ItemArgument]:
    name, parameters = factory.tg_kwargs["group_id"], inspect.signature(factory.function).parameters
    if isinstance(inputs, Rows):
        if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters.values()):
            raise TypeError(f"iterate_kwargs() needs to know the arguments of {name}, so it can't take * or **")
        own = {
            key: ItemArgument(key, each.default)
            for key, each in parameters.items()
            if key not in factory.partial_kwargs
        }
        names = recipes.names_in_rows(inputs.value, name)
    else:
        own = {key: ItemArgument(key) for key in inputs.value}
        names = list(own)
        if not own:
            raise TypeError("no arguments to iterate over")
        recipes.check_columns(inputs.value, name)
    with recipes.reworded("iterate" if isinstance(inputs, Product) else "iterate_kwargs"):
        groups.check_names(factory, names)
    if twice := sorted(factory.partial_kwargs.keys() & names):
        raise TypeError(f"{name} has {twice[0]!r} both in .partial() and among what it iterates over")
    return own


def _task_ids_in(value: Any) -> set[str]:
    return {producer.task_id for producer, _ in XComArg.iter_xcom_references(outputs_in(value))}


def _fields(steps: list[Step], result: int | None, before: dict[str, set[str]]) -> dict[str, Any]:
    """Return those that the node has from its steps."""
    nodes = [step.node for step in steps]
    return {
        **_ONLY_FOR_STEPS,
        **{name: steps[0].field(name) for name in SHARED},
        **{
            name: max(getattr(node, name) for node in nodes)
            for name in ("pool_slots", "priority_weight", "depends_on_past")
        },
        **{name: _once_each([each for step in steps for each in step.field(name)]) for name in ("inlets", "outlets")},
        "trigger_rule": _trigger_rule(steps, before),
        "do_xcom_push": result is not None and steps[result].field("do_xcom_push"),
        "multiple_outputs": False,
    }


def _once_each(values: list[Any]) -> list[Any]:
    return [each for at, each in enumerate(values) if each not in values[:at]]


def _trigger_rule(steps: list[Step], before: dict[str, set[str]]) -> Any:
    """The first steps' rule says whether the whole runs. A later step takes its outside upstreams for succeeded."""
    firsts = [step for step in steps if step.node.upstream_task_ids <= before[step.name]]
    rule = firsts[0].field("trigger_rule")
    for step in steps:
        if step in firsts:
            differs = step.field("trigger_rule") != rule or (
                rule != "all_success" and before[step.name] != before[firsts[0].name]
            )
        else:
            follows = before[step.name] - _task_ids_in(step.node.taken)
            differs = bool(before[step.name] and rule != "all_success") or bool(
                follows and step.field("trigger_rule") != "all_success"
            )
        if differs:
            raise ValueError(
                f"{step.node.task_id} has its own trigger rule towards tasks outside its group, which is one task "
                "instance with one rule. Give the first steps the same rule, and if that is not all_success, the same "
                "upstream tasks. A later step can follow a task outside only with all_success"
            )
    return rule


def _pattern(factory: Any, definition: Definition, fields: dict[str, Any]) -> Pattern:
    group, parent = definition.group, definition.group.parent_group
    assert parent is not None and group.group_id is not None
    policy = fields.get("item_policy")
    for field in changed_fields(policy) if isinstance(policy, ItemPolicy) else ():
        if field not in recipes.OF_A_GROUP:
            raise TypeError(f"the item_policy of the task group {group.group_id} has {field}; give that to its steps")
    shown = {"doc_md": group.doc_md or factory.function.__doc__, "task_display_name": group.group_display_name or None}
    target = TaskGroupOperator.partial(
        task_id=group.group_id.removeprefix(parent.child_id("")),
        dag=group.dag,
        task_group=parent,
        default_args=group.default_args,
        **{name: value for name, value in fields.items() if name != "item_policy"},
        **{name: value for name, value in shown.items() if value},
    )
    pattern = Pattern(target, lambda each: each.expand_kwargs([]))
    pattern.base_arguments.update(_ONLY_FOR_STEPS)  # Or its default_args would stand in for a None.
    policy = pattern.options["item_policy"] = policy or pattern.options["item_policy"]
    named = [
        name
        for text in (getattr(policy, "key", None), getattr(policy, "label", None))
        for name in label_fields(text or "")
    ]
    pattern.function_arguments = {name: value for name, value in factory.partial_kwargs.items() if name in named}
    return pattern
