"""The wrappers and methods that let a Dag file call `.iterate()`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from taskiter_runner.sdk import features
from taskiter_runner.sdk.partials import DETACHED, OPTIONS, TASK_DEFAULTS
from taskiter_runner.sdk.shapes import is_iterated


def iterate_method(self: Any, /, **inputs: Any) -> Any:
    return _api().define_product(self, inputs)


def iterate_kwargs_method(self: Any, kwargs: Any, *, strict: bool = True) -> Any:
    return _api().define_rows(self, kwargs, strict=strict)


def spread_method(self: Any, across: Any) -> Any:
    api = _api()
    features.require(features.SPREADING)
    return api.Spread(self, across)


def accept_group_options(wrapped: Callable[..., Any], factory: Any, args: Any, kwargs: Any) -> None:
    given = kwargs.get("tg_kwargs") or {}
    if not (ours := {name: given[name] for name in OPTIONS if name in given}):
        wrapped(*args, **kwargs)
        return
    wrapped(*args, **{**kwargs, "tg_kwargs": {name: value for name, value in given.items() if name not in ours}})
    factory.tg_kwargs.update(ours)


def refuse_group_options(wrapped: Callable[..., Any], factory: Any, args: Any, kwargs: Any) -> Any:
    for name in OPTIONS:
        if name in factory.tg_kwargs:
            group = factory.tg_kwargs["group_id"]
            raise TypeError(
                f"{group} has {name}, which only an iterated task group takes; remove it, or use .iterate()"
            )
    return wrapped(*args, **kwargs)


def dag_policy(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    with _facing_policy((*args, *kwargs.values())[0].tasks):
        return wrapped(*args, **kwargs)


def task_policy(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    task = (*args, *kwargs.values())[0]
    group = task.recipe.group if is_iterated(task) else None
    for step in group.steps if group else ():  # Or a group would be a way around a site's rules.
        with _facing_policy([step.node]):
            wrapped(step.node)
    with _facing_policy([task]):
        return wrapped(*args, **kwargs)


def _facing_policy(tasks: Iterable[Any]) -> ExitStack:
    stack = ExitStack()
    for task in tasks:
        if hasattr(type(task), "facing_policy"):
            stack.enter_context(task.facing_policy())
    return stack


def accept_options(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    stock_partial = wrapped(*args, **kwargs)

    @functools.wraps(stock_partial)
    def partial(*positional: Any, **arguments: Any) -> Any:
        if arguments.get("item_policy", ...) is None and not _takes_a_policy(
            getattr(stock_partial, "__self__", object)
        ):
            from taskiter_runner.core.policy import ItemPolicy

            arguments["item_policy"] = ItemPolicy()
        ours = {name: arguments.pop(name) for name in OPTIONS if _is_option(name, arguments)}
        defaults = arguments.get("default_args")
        result = stock_partial(*positional, **arguments)
        result.kwargs.update(ours)
        if defaults and any(name in defaults for name in OPTIONS):
            result.kwargs[TASK_DEFAULTS] = defaults  # partial() itself forgets them.
        return result

    return partial


def accept_template(wrapped: Callable[..., Any], decorator: Any, args: Any, kwargs: Any) -> None:
    given = decorator.kwargs
    hidden = {"task_concurrency": given.pop("task_concurrency")} if type(given.get("task_concurrency")) is str else {}
    try:
        wrapped(*args, **kwargs)
    finally:
        given.update(hidden)


def register_mapped(wrapped: Callable[..., Any], operator: Any, args: Any, kwargs: Any) -> None:
    operator.partial_kwargs.pop(TASK_DEFAULTS, None)
    if DETACHED.get():
        return
    for name in OPTIONS:
        if _is_option(name, operator.partial_kwargs) and operator.partial_kwargs.pop(name) is not None:
            raise TypeError(
                f"{operator.task_id} has {name}, which only an iterated task takes; remove it, or use .iterate()"
            )
    for value in operator.partial_kwargs.values():
        if type(value).__module__ == "taskiter_runner.inputs.resources" and hasattr(value, "iter_references"):
            value.iter_references()  # A resource refuses. Airflow asks only those in templated fields.
    wrapped(*args, **kwargs)


def _is_option(name: str, arguments: dict[str, Any]) -> bool:
    # An operator may have an item_policy argument of its own. Airflow has reserved task_concurrency.
    return name in arguments and (
        name == "task_concurrency" or type(arguments[name]).__module__ == "taskiter_runner.core.policy"
    )


def _takes_a_policy(operator_class: Any) -> bool:
    return any("item_policy" in inspect.signature(each.__init__).parameters for each in operator_class.__mro__)


def _api() -> Any:
    features.require()  # First, as what follows may not import on an unsupported Airflow.
    from taskiter_runner.define import api

    return api
