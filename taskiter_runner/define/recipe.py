"""Checking what a Dag file says about an iterated task, and making its `Recipe`."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from airflow.sdk import BaseSensorOperator, XComArg
from airflow.sdk.bases.skipmixin import SkipMixin

from taskiter_runner.core.extent import checked_total
from taskiter_runner.core.policy import ItemPolicy, is_template, label_fields
from taskiter_runner.core.signature import Signature
from taskiter_runner.define import calls, templated
from taskiter_runner.inputs.calls import GeneratorCall, outputs_in
from taskiter_runner.inputs.columns import check_iterable, refuse_generator
from taskiter_runner.inputs.items import Product, Rows, check_row
from taskiter_runner.items.recipe import Group, Recipe
from taskiter_runner.sdk import features
from taskiter_runner.sdk.node import check_definable, loop_around
from taskiter_runner.sdk.partials import IN_GROUP
from taskiter_runner.sdk.pattern import Pattern, Target
from taskiter_runner.sdk.references import references_of
from taskiter_runner.sdk.xcom_args import Reference
from taskiter_runner.storage.keys import RECORDS_KEY
from taskiter_runner.storage.results.entries import selected_by
from taskiter_runner.task.steering import checked_concurrency

OF_A_GROUP = (
    "stop_after",
    "key",
    "label",
    "tolerated_failures",
    "fail_fast",
    "keep_inputs",
    "revision",
    "incremental",
    "max_items",
)
"""The fields of an `ItemPolicy` that are about whole items. The others are about a step's calls."""


def of_product(target: Target, inputs: dict[str, Any]) -> Recipe:
    # Airflow checks the names against empty lists. It would walk the real ones, however long.
    pattern = _pattern(target, lambda each: each.expand(**{name: [] for name in inputs}), "iterate")
    check_columns(inputs, pattern.mapped.task_id)
    return _of_task(pattern, Product(inputs))


def of_rows(target: Target, rows: Any, *, strict: bool) -> Recipe:
    pattern = _pattern(target, lambda each: each.expand_kwargs([], strict=strict), "iterate_kwargs")
    if names := names_in_rows(rows, pattern.mapped.task_id):
        with reworded("iterate_kwargs"):
            pattern.check_names(names)
    return _of_task(pattern, Rows(rows))


def of_step(target: Target) -> Recipe:
    """For a task of a group that is called once for each item."""
    return checked(_pattern(target, lambda each: each.expand_kwargs([], strict=False), "iterate"), Rows([]))


def check_columns(inputs: dict[str, Any], task: str) -> None:
    literals = {name: value for name, value in inputs.items() if not isinstance(value, Reference)}
    for name, value in literals.items():
        check_iterable(value, f"the argument {name!r} of {task}")
    checked_total(math.prod(map(len, literals.values())))


def names_in_rows(rows: Any, task: str) -> list[str]:
    """Check those that are written in the Dag file, and return their names."""
    if isinstance(rows, Reference):
        return []
    refuse_generator(rows, f"the kwargs of {task}")
    if isinstance(rows, str | bytes) or not isinstance(rows, Sequence):
        raise TypeError(f"iterate_kwargs() needs a list of mappings or a task's output, not a {type(rows).__name__}")
    checked_total(len(rows))
    names: set[str] = set()
    for row in rows:
        if not isinstance(row, Reference):
            check_row(row)
            names.update(row)
    return sorted(names)


def with_option(recipe: Recipe, name: str, value: Any) -> Recipe:
    """For ``task_concurrency`` or ``item_policy`` that is set on the task later, as by a cluster policy."""
    pattern = copy.copy(recipe.pattern)
    pattern.options = {**pattern.options, name: value}
    return checked(pattern, recipe.inputs, recipe.group)


def _of_task(pattern: Pattern, inputs: Product | Rows) -> Recipe:
    _refuse_unsuitable(pattern)
    return checked(pattern, inputs)


def _pattern(target: Target, expand: Callable[[Any], Any], method: str) -> Pattern:
    with reworded(method):
        return Pattern(target, expand)


def checked(pattern: Pattern, inputs: Product | Rows, group: Group | None = None) -> Recipe:
    name = pattern.mapped.task_id
    calls.check(pattern, inputs)
    _refuse_input_from_a_loop(pattern, inputs)
    concurrency, policy = pattern.options["task_concurrency"], pattern.options["item_policy"]
    if concurrency is not None and not is_template(concurrency):
        checked_concurrency(concurrency, name)
    if policy is not None and not isinstance(policy, ItemPolicy):
        raise TypeError(f"item_policy of {name} is a {type(policy).__name__}, but must be like ItemPolicy(retries=3)")
    check_definable(pattern)
    if policy and group:  # It may be from default_args, and so be meant for the steps too.
        policy = ItemPolicy(**{field: getattr(policy, field) for field in OF_A_GROUP})
    if policy and policy.run_in == "process":
        features.require(features.PROCESSES)
    recipe = Recipe(pattern, inputs, concurrency, policy or ItemPolicy(), group)
    templated.check_syntax(recipe)
    if recipe.policy.incremental and (group or not IN_GROUP.get()):  # A step may have it from default_args.
        _check_incremental(recipe)
    if isinstance(inputs, Product):
        # A step's key is of no use, and is refused unless it comes from default_args.
        _check_named_arguments(pattern, list(inputs.value), ItemPolicy() if IN_GROUP.get() else recipe.policy)
        check_limits(pattern, list(inputs.value), recipe.policy)
    elif (recipe.policy.limits or recipe.policy.cost) and _are_all_written_out(inputs.value):
        check_limits(pattern, names_in_rows(inputs.value, name), recipe.policy)
    return recipe


def _are_all_written_out(rows: Any) -> bool:
    return isinstance(rows, Sequence) and bool(rows) and not any(isinstance(row, Reference) for row in rows)


def _check_named_arguments(pattern: Pattern, own: list[str], policy: ItemPolicy) -> None:
    task, shared = pattern.mapped.task_id, {**pattern.operator_arguments, **pattern.function_arguments}
    suggestion = f'try "{{{own[0]}}}"'
    for option, text in (("label", policy.label), ("key", policy.key)):
        if text and (unknown := set(label_fields(text)) - {*own, *shared}):
            raise ValueError(
                f"the {option} of {task} names {min(unknown)!r}, which is none of its arguments; {suggestion}"
            )
    if policy.key and set(label_fields(policy.key)).isdisjoint(own):
        raise ValueError(f"the key of {task} names only partial arguments, so all items would share it; {suggestion}")


def check_limits(pattern: Pattern, own: list[str], policy: ItemPolicy) -> None:
    """:param own: The arguments that differ from call to call."""
    task, shared = pattern.mapped.task_id, {**pattern.operator_arguments, **pattern.function_arguments}
    for per in policy.pers:
        if unknown := set(label_fields(per)) - {*own, *shared}:
            suggestion = f'; try "{{{own[0]}}}"' if own else ""
            raise ValueError(
                f"the per of a Limit of {task} names {min(unknown)!r}, which is none of its arguments{suggestion}"
            )
    for cost in filter(None, (policy.cost, *(limit.cost for limit in policy.limits))):
        if missing := Signature(cost).missing(own, shared):
            raise ValueError(
                f"the cost of {task} takes {missing[0]!r}, which is none of its arguments; it can take "
                f"{', '.join(own)} and those of .partial()"
            )


def _check_incremental(recipe: Recipe) -> None:
    mapped, inputs = recipe.pattern.mapped, recipe.inputs
    features.require(features.INCREMENTAL)
    if around := mapped.get_closest_mapped_task_group() or loop_around(mapped):
        raise ValueError(
            f"{mapped.task_id} can't be incremental inside {around.group_id}, where it has several instances in each "
            "run. Iterate the whole group, or make one input of all its items"
        )
    if not (givers[-1].recipe if (givers := recipe.key_givers) else recipe).policy.key:
        example = next(iter(inputs.value)) if isinstance(inputs, Product) else "id"
        raise ValueError(
            f"{mapped.task_id} is incremental, so its items need a key by which a later run knows them. Give it one, "
            f'as in ItemPolicy(key="{{{example}}}"), or iterate over the result of a task that has one'
        )
    taken: list[tuple[Any, str]] = list(XComArg.iter_xcom_references(outputs_in([inputs.value])))
    seen = set()
    for task, key in taken:  # It grows meanwhile.
        state, fresh = selected_by(key) if key.startswith(RECORDS_KEY) else (None, None)
        if state == "removed" or fresh is not None:
            raise ValueError(
                f"the input of {mapped.task_id} comes from what has changed in {task.task_id}, so it can't be "
                "incremental: all that has not changed would count as removed. Leave that out, or take the whole result"
            )
        if task.task_id not in seen:
            seen.add(task.task_id)
            taken += references_of(task)


def _refuse_unsuitable(pattern: Pattern) -> None:
    kind = pattern.operator_class
    subject = f"{pattern.mapped.task_id} can't iterate: {pattern.mapped.operator_name}"
    if any(base.__name__ == "HITLOperator" for base in kind.__mro__):
        raise TypeError(f"{subject} waits for a person, who answers once per task instance. Use .expand()")
    if issubclass(kind, SkipMixin) and not issubclass(kind, BaseSensorOperator):
        raise TypeError(
            f"{subject} chooses which tasks run next, and its items could disagree. "
            "Use .expand(), or iterate a plain task and branch on its results"
        )


def _refuse_input_from_a_loop(pattern: Pattern, inputs: Product | Rows) -> None:
    given = inputs.value
    values = given.values() if isinstance(given, Mapping) else given if isinstance(given, Sequence) else [given]
    outputs = [value for value in values if isinstance(value, XComArg) and not isinstance(value, GeneratorCall)]
    for producer, _ in XComArg.iter_xcom_references(outputs):
        if (loop := loop_around(producer)) is not None and loop is not loop_around(pattern.mapped):
            raise ValueError(
                f"{pattern.mapped.task_id} can't iterate over {producer.task_id}, which has a result for each pass of "
                f"the loop {loop.group_id}. Iterate inside that loop, or over a task after it that returns the items"
            )


@contextmanager
def reworded(method: str) -> Iterator[None]:
    """Airflow's messages speak of the method that we called on the user's behalf."""
    try:
        yield
    except (TypeError, ValueError) as error:
        message = str(error).replace("expand against", "iterate over")
        for theirs in ("expand_kwargs()", "expand()", "partial()"):
            message = message.replace(theirs, f"{method}()")
        raise type(error)(message) from None
