"""
Running one operator for a task instance: its hooks, its callbacks and its asset events.

The runner's own function for this can't serve an indexed task. It exports to the environment and arms a process-wide
timer without asking the task instance, and it can't await. So the iterated task and its items all go through `call`.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

import structlog
from airflow.sdk import Asset, BaseOperator
from airflow.sdk.bases.decorator import DecoratedOperator
from airflow.sdk.bases.operator import ExecutorSafeguard
from airflow.sdk.execution_time import comms, task_runner
from airflow.sdk.execution_time.callback_runner import create_executable_runner

from taskiter_runner.sdk import features
from taskiter_runner.sdk.isolation import private_copy

log = structlog.get_logger(logger_name="task")


def call(ti: Any, context: Any, method: Callable[..., Any]) -> Any:
    """Call a method of the task instance's operator, with the environment and the time limit that it asks for."""
    ti.export_context_to_env()
    if ti.enforces_execution_timeout():  # Airflow's own way arms the timer and, from 3.4, tells the supervisor.
        return task_runner._execute_task.__wrapped__(context, ti, log)
    ExecutorSafeguard.tracker.set(ti.task)
    return method(context=context)


def execute(ti: Any, context: Any, method: Callable[..., Any]) -> Any:
    """Call ``execute`` or ``resume_execution`` with the hooks around it. The caller provides a context of variables."""
    before(ti.task, context)
    result = call(ti, context, method)
    after(ti.task, context, result)
    return result


async def aexecute(ti: Any, context: Any) -> Any:
    """The same for an async operator. Its hooks may block, so they get a thread."""
    operator, is_hooked = ti.task, has_hooks(ti.task)
    if is_hooked:
        await asyncio.to_thread(before, operator, context)
    if is_decorated := isinstance(operator, DecoratedOperator):  # Its ``execute`` does these two things.
        note_asset_arguments(operator, operator.op_kwargs.values())
    result = await call(ti, context, operator.aexecute)
    if is_decorated:
        note_returned_assets(operator, result)
    if is_hooked:
        await asyncio.to_thread(after, operator, context, result)
    return result


def note_asset_arguments(operator: Any, arguments: Iterable[Any]) -> None:
    """The assets among a decorated task's arguments become its inlets."""
    operator.inlets.extend(each for each in arguments if isinstance(each, Asset))


def note_returned_assets(operator: Any, result: Any) -> None:
    """A decorated task's returned assets become its outlets."""
    if holds_assets(result):
        features.require(features.ASSET_EVENTS)
        operator._handle_output(result)


def holds_assets(result: Any) -> bool:
    return isinstance(result, Asset) or (isinstance(result, list) and any(isinstance(each, Asset) for each in result))


def has_followup(operator: BaseOperator, state: str) -> bool:
    """Say whether any of the user's code is to see an item of this operator that has ended in this state."""
    if state == "failed":
        callbacks = operator.on_failure_callback or operator.on_retry_callback
    else:
        callbacks = operator.on_success_callback if state == "success" else operator.on_skipped_callback
    if callbacks:  # Its constructor may have added them.
        features.require(features.CALLBACKS)
    return bool(callbacks or (state == "failed" and operator.retry_policy))


def has_hooks(operator: BaseOperator) -> bool:
    return bool(
        operator._pre_execute_hook
        or operator._post_execute_hook
        or operator.on_execute_callback
        or _overrides(operator, "pre_execute")
        or _overrides(operator, "post_execute")
    )


def before(operator: BaseOperator, context: Any) -> None:
    if operator._pre_execute_hook is not None:
        _call(operator._pre_execute_hook, context)
    if _overrides(operator, "pre_execute"):
        _call(operator.pre_execute, context)
    if operator.on_execute_callback:
        fire(operator, "on_execute_callback", context)


def after(operator: BaseOperator, context: Any, result: Any) -> None:
    if operator._post_execute_hook is not None:
        _call(operator._post_execute_hook, context, result)
    if _overrides(operator, "post_execute"):
        _call(operator.post_execute, context)


def fire(operator: BaseOperator, kind: Any, context: Any) -> None:
    """Run the callbacks of one kind. Their errors are logged."""
    features.require(features.CALLBACKS)
    vars(operator)[kind] = private_copy(getattr(operator, kind))  # A notifier renders its templates in place.
    task_runner._run_task_state_change_callbacks(operator, kind, context, log)


def asset_events(context: Any) -> list[dict[str, Any]]:
    features.require(features.ASSET_EVENTS)
    return list(task_runner._serialize_outlet_events(context["outlet_events"]))


def asset_profiles(outlets: list[Any]) -> list[dict[str, Any]]:
    features.require(features.ASSET_EVENTS)
    return [profile.model_dump(mode="json") for profile in task_runner._build_asset_profiles(outlets)]


def channel() -> Any:
    return task_runner.SUPERVISOR_COMMS


def has_own_process() -> bool:
    """False under ``dag.test()``, where the task runs in the caller's process."""
    return isinstance(getattr(task_runner, "SUPERVISOR_COMMS", None), comms.CommsDecoder)


def _overrides(operator: BaseOperator, hook: str) -> bool:
    return getattr(getattr(operator, hook), "__func__", None) is not getattr(BaseOperator, hook)


def _call(hook: Callable[..., Any], context: Any, *more: Any) -> None:
    create_executable_runner(hook, context["outlet_events"], logger=log).run(context, *more)
