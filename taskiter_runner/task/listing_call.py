"""The call that lists what a step iterates over for one item. It runs as any call does, as it runs the user's code."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, aclosing, closing
from itertools import count
from typing import Any

from airflow.sdk import get_current_context, literal, task
from airflow.sdk.definitions.xcom_arg import MapXComArg
from airflow.sdk.exceptions import AirflowFailException

from taskiter_runner.core.block import Block
from taskiter_runner.core.current import CURRENT
from taskiter_runner.core.extent import MOST_ITEMS
from taskiter_runner.inputs.items import Product, Rows
from taskiter_runner.inputs.snapshots import Snapshots
from taskiter_runner.inputs.sources import Source
from taskiter_runner.inputs.step_values import Known, leaves_in, with_leaves
from taskiter_runner.sdk.pattern import Pattern

_NO_MORE_THAN_A_CALL = dict.fromkeys(
    (
        *("on_execute_callback", "on_success_callback", "on_skipped_callback", "on_failure_callback"),
        *("on_retry_callback", "pre_execute", "post_execute", "inlets", "outlets", "map_index_template"),
        *("retry_policy", "execution_timeout"),
    )
)


def pattern_for(inputs: Product | Rows, step: Pattern) -> Pattern:
    """Return that of a ``@task`` whose partial arguments are those of the input's source, if it has one."""
    source, arguments = inputs.source, dict[str, Any]()
    if source is None:

        def function(**_: Any) -> Any:
            return _listed(inputs)

    else:
        start = _starter(source, arguments, count())

        def sync(**given: Any) -> Any:
            values, snapshot = list[Any](), Snapshots(source.of).of
            with ExitStack() as stack:
                for value in start(given, lambda each: stack.enter_context(closing(each))):
                    _add(values, snapshot(value), source)
            return _listed(inputs, values)

        async def awaiting(**given: Any) -> Any:
            values, snapshot, opened = list[Any](), Snapshots(source.of).of, list[Any]()
            async with AsyncExitStack() as stack:
                generator = start(given, lambda each: opened.append(each) or each)  # type: ignore[func-returns-value]
                for each in opened:
                    await stack.enter_async_context(aclosing(each))
                async for value in generator:
                    _add(values, snapshot(value), source)
            return _listed(inputs, values)

        function = awaiting if source.of.is_async else sync
    mapped = step.mapped
    place = {"task_id": "input", "dag": mapped.dag, "task_group": mapped.task_group, "trigger_rule": "all_success"}
    target: Any = task(function, do_xcom_push=False, multiple_outputs=False, **place, **_NO_MORE_THAN_A_CALL)  # type: ignore[call-overload]
    return Pattern(target.partial(**arguments), lambda each: each.expand_kwargs([]))


def _starter(source: Source[Any], arguments: dict[str, Any], numbers: count[int]) -> Callable[..., Any]:
    """Add its arguments, and those of the sources that it takes. Return what starts it, given their values."""

    def plan(value: Any) -> Callable[..., Any]:
        if isinstance(value, Source):
            inner = _starter(value, arguments, numbers)
            mapped = _amapped if value.of.is_async else map
            return lambda given, hold: mapped(value.mapped, inner(given, hold))
        arguments[name := f"argument_{next(numbers)}"] = value
        return lambda given, _: given[name]

    planned = source.arguments.with_each(plan)
    return lambda given, hold: hold(
        source.of.start(planned.with_each(lambda each: each(given, hold)), get_current_context())
    )


async def _amapped(function: Callable[[Any], Any], values: Any) -> Any:
    async for value in values:
        yield function(value)


def _add(values: list[Any], value: Any, source: Source[Any]) -> None:
    if len(values) == MOST_ITEMS:
        raise AirflowFailException(f"{source.of} gives more than {MOST_ITEMS:,} values for one item; see that it ends")
    values.append(value)


def _listed(inputs: Product | Rows, of_source: list[Any] | None = None) -> Block:
    call, context = CURRENT.get(), get_current_context()
    if (source := inputs.source) is not None:
        known: Any = Known(of_source)
        column = MapXComArg(known, source.callables) if source.callables else known
        inputs = (
            Rows(column) if isinstance(inputs, Rows) else Product({**inputs.value, next(iter(inputs.value)): column})
        )
    items = inputs.open(context, call.builder.parent.stop.check)
    if not (given := list(items.read(range(items.total or 0)))):
        return Block([])
    arguments, literals, errors = map(list, zip(*given, strict=True))
    block = Block(list(range(len(given))), arguments, literals, errors if any(errors) else [])
    for own, names in zip(arguments, literals, strict=True):
        for name in names:
            if leaves_in(own[name]):  # Now, as a batch has no one item to resolve them for.
                own[name] = with_leaves(own[name], lambda leaf: literal(leaf.resolve(context)))
    call.builder.fingerprints.take(block)
    return block
