"""Making steps of the tasks that a group's function has defined, and refusing those that can't be."""

from __future__ import annotations

from dataclasses import fields
from graphlib import CycleError, TopologicalSorter
from typing import Any

from airflow.sdk import BaseOperator
from airflow.sdk.bases.decorator import DecoratedOperator

from taskiter_runner.core.policy import ItemPolicy
from taskiter_runner.define import recipe as recipes
from taskiter_runner.define.operator import IteratedOperator
from taskiter_runner.inputs.calls import calls_in, outputs_in
from taskiter_runner.inputs.resources import Resource
from taskiter_runner.inputs.step_values import ItemArgument, leaves_in
from taskiter_runner.items.recipe import Step
from taskiter_runner.sdk import groups
from taskiter_runner.sdk.constructor import BASE_PARAMETERS
from taskiter_runner.sdk.groups import Construction, Definition
from taskiter_runner.sdk.node import arguments_for, loop_around

SHARED = ("pool", "queue", "executor", "executor_config", "run_as_user")
_OF_ANY_OPERATOR = BASE_PARAMETERS - {"task_id", "dag", "task_group", "params", "default_args", "map_index_template"}


def steps_of(definition: Definition, of_input: set[str]) -> tuple[list[Step], dict[int, int]]:
    """
    Return them with each after those that it follows, and their positions by the id of the task that each was.

    :param of_input: The tasks that the group iterates over.
    """
    group, tasks = definition.group, {task.task_id: task for task in definition.group}
    if not tasks:
        raise ValueError(f"the task group {group.group_id} has no task to iterate")
    for task in tasks.values():
        _refuse_unsuitable(task, group)
    for task in tasks.values():  # Airflow gives a field that is no template no edge.
        made = definition.constructions.get(id(task))
        for producer in _producers_in([made.arguments if made else (), getattr(task, "taken", ())]):
            task.set_upstream(producer)
    try:
        inner = {name: sorted(task.upstream_task_ids & tasks.keys()) for name, task in tasks.items()}
        order = [tasks[name] for name in TopologicalSorter(inner).static_order()]
    except CycleError as error:
        raise ValueError(f"the steps of {group.group_id} follow each other in a circle: {error.args[1]}") from None
    steps = [_step_of(task, definition, set(tasks), of_input) for task in order]
    _refuse_differences(steps, group.group_id)
    return steps, {id(task): at for at, task in enumerate(order)}


def changed_fields(policy: ItemPolicy) -> list[str]:
    return [field.name for field in fields(policy) if getattr(policy, field.name) != field.default]


def _step_of(task: Any, definition: Definition, inside: set[str], of_input: set[str]) -> Step:
    made, group = definition.constructions.get(id(task)), definition.group
    outside, children = task.upstream_task_ids - inside, task.downstream_task_ids - inside
    if iterates := isinstance(task, IteratedOperator):
        node, own = task, {}
    else:
        assert made is not None
        node = _node_like(task, made, inside)
        constructed = {name: made.fields[name][0] for name in _OF_ANY_OPERATOR if name in made.fields}
        own = {name: value for name, value in constructed.items() if value != getattr(node, name)}
        for name, value in made.assigned_since(task).items():
            node.assign(name, value)
            own.pop(name, None)
    recipe = node.recipe_in_force()
    arguments = [recipe.pattern.partial_arguments, recipe.inputs.value]
    takes_item = any(isinstance(each, ItemArgument) for each in outputs_in(arguments))
    step = Step(
        task.task_id.removeprefix(group.child_id("")),
        node,
        iterates,
        len(outside | of_input if takes_item else outside),
        children,
        own,
    )
    _check_arguments(step, inside)
    return step


def _node_like(task: Any, made: Construction, inside: set[str]) -> IteratedOperator:
    """Put an iterated task in the place of an operator, with all its arguments as partial ones."""
    if "task_id" not in made.arguments:
        raise TypeError(f"{task.task_id} can't be a step, as its class chooses its own task_id; have it take one")
    settings = {name: value for name, value in made.arguments.items() if name not in ("op_args", "op_kwargs")}
    # A decorator around the function may count on getting an argument as it was given.
    is_wrapped = hasattr(made.arguments.get("python_callable"), "__wrapped__") and made.arguments.get("op_args")
    is_batched = getattr(made.arguments.get("item_policy"), "batch_size", None)
    by_name = not (_is_per_item(settings, inside) or (is_wrapped and not is_batched))
    groups.remove_task(task)
    recipe = recipes.of_step(groups.target_like(task, made, by_name=by_name))
    pattern = recipe.pattern
    # partial() fills in every default, and a constructor that sets one of those for itself would get it twice.
    pattern.base_arguments = {name: each for name, each in pattern.base_arguments.items() if name in made.arguments}
    node = IteratedOperator(**arguments_for(pattern), default_args=made.arguments.get("default_args"))
    node.stand_for(recipe)
    node.upstream_task_ids, node.downstream_task_ids = task.upstream_task_ids, task.downstream_task_ids
    if node.recipe.policy.batch_size and isinstance(task, DecoratedOperator) and not pattern.is_decorated:
        raise TypeError(f"{task.task_id} has batch_size, so it can take an item's values only as named parameters")
    return node


def _check_arguments(step: Step, inside: set[str]) -> None:
    recipe, name = step.node.recipe_in_force(), step.node.task_id
    pattern = recipe.pattern
    if pattern.is_decorated and _is_per_item(pattern.operator_arguments, inside):
        raise TypeError(f"{name} iterates, so only its function's arguments can take an item's values")
    given = pattern.function_arguments if pattern.is_decorated else pattern.operator_arguments
    for argument, value in [*given.items(), *((None, call) for call in calls_in(recipe.inputs.value))]:
        calls = calls_in(value) if argument else [each for each in value.inner if isinstance(each, Resource)]
        if any(_is_per_item(value if argument else call, inside) for call in calls):
            raise TypeError(
                f"{name} has {calls[0].of}, which all items share, together with a value of one item; "
                "give it an argument of its own, and only arguments that are the same for all"
            )
    if not step.iterates:
        recipes.check_limits(pattern, [name for name in given if _is_per_item(given[name], inside)], recipe.policy)
    is_default = pattern.options["item_policy"] == pattern.default_options["item_policy"]
    allowed = ("label", "revision", "stop_after", "tolerated_failures" if step.iterates else "")
    for field in () if is_default else changed_fields(recipe.policy):
        if field in recipes.OF_A_GROUP and field not in allowed:
            raise TypeError(
                f"the item_policy of the step {name} has {field}, which is about whole items; give it to the group"
            )


def _is_per_item(value: Any, inside: set[str]) -> bool:
    leaves = [leaf for output in outputs_in(value) for leaf in leaves_in(output)]
    return any(
        isinstance(each, ItemArgument) or getattr(getattr(each, "operator", None), "task_id", None) in inside
        for each in leaves
    )


def _producers_in(value: Any) -> list[Any]:
    references = [each for each in outputs_in(value) if hasattr(each, "iter_references")]
    return [producer for each in references for producer, _ in each.iter_references()]


def _refuse_unsuitable(task: Any, group: Any) -> None:
    subject = f"{task.task_id} can't be a step of the iterated task group {group.group_id}"
    mapped = task.get_closest_mapped_task_group()
    is_in_mapped_group = mapped is not None and mapped.group_id in group.get_task_group_dict()
    if not isinstance(task, BaseOperator) or hasattr(type(task), "shares_id") or is_in_mapped_group:
        raise TypeError(
            f"{subject}, as it would be several task instances. Use .iterate() on it, or .spread() the group"
        )
    if getattr(getattr(task, "recipe", None), "group", None):
        raise TypeError(f"{subject}, as it is one itself. Call that group plainly, and use .iterate() on its tasks")
    if task.is_setup or task.is_teardown:
        raise TypeError(f"{subject}, as it is a setup or a teardown. Put it around the group, or use a @resource")
    if any(base.__name__ == "HITLOperator" for base in type(task).__mro__):
        raise TypeError(
            f"{subject}, as it waits for a person, who answers once per task instance. Use .expand() on the group"
        )
    if (loop := loop_around(task)) is not None and loop.group_id in group.get_task_group_dict():
        raise TypeError(f"{subject}, as it is in a loop. Loop inside a task, or use .expand() on the group")


def _refuse_differences(steps: list[Step], group: Any) -> None:
    for name in SHARED:
        first = steps[0].field(name)
        if other := next((step for step in steps if step.field(name) != first), None):
            raise ValueError(
                f"the steps of {group} run in one task instance, and differ in {name}: {steps[0].name} has {first!r} "
                f"and {other.name} has {other.field(name)!r}. Give all the same, as in the group's default_args, or "
                f"move {other.name} to an iterated task of its own. A step's task_concurrency limits it"
            )
