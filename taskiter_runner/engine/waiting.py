"""What an operator hands over to Airflow to wait for, waited for on the loop: a trigger, a new poke, a Dag run."""

from __future__ import annotations

import asyncio
import logging
import pkgutil
import traceback
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from airflow.sdk import serde
from airflow.sdk.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowRescheduleException,
    AirflowSkipException,
    DagRunTriggerException,
    TaskDeferred,
)

from taskiter_runner.core.policy import seconds
from taskiter_runner.items.task import IndexedTask
from taskiter_runner.sdk import dag_runs

log = logging.getLogger("taskiter")

WAITS = (TaskDeferred, AirflowRescheduleException, DagRunTriggerException)

Step = Callable[[], Any]

_FAIL = "__fail__"
_RUN_TRIGGER = "airflow.providers.standard.triggers.external_task.DagStateTrigger"


async def wait_out(task: IndexedTask, request: BaseException) -> Step:
    """Wait for one of `WAITS`, and return the task's next step. Raises what the task is to end with."""
    if isinstance(request, TaskDeferred):
        return await _deferred(task, request)
    if isinstance(request, AirflowRescheduleException):
        await asyncio.sleep((request.reschedule_date - datetime.now(UTC)).total_seconds())
        return task.poke_again
    return await _triggered_run(task, request)


async def _deferred(task: IndexedTask, deferral: TaskDeferred) -> Step:
    from airflow.triggers.base import BaseTaskEndEvent

    # A triggerer builds the trigger anew from its serialized form, and some triggers count on that.
    arguments = _as_if_stored(deferral.kwargs or {})
    path, trigger_arguments = deferral.trigger.serialize()
    trigger = _class_of(deferral.trigger, path)(**_as_if_stored(trigger_arguments))
    trigger.task_instance = task.context["ti"]
    limit = asyncio.timeout(None if deferral.timeout is None else seconds(deferral.timeout))
    try:
        async with limit:
            event, reported = await _first_event(trigger, is_timed_out=limit.expired)
    except Exception as error:
        if limit.expired():
            return partial(task.resume, _FAIL, {"error": "Trigger timeout"})
        failure = {"error": "Trigger failure", "traceback": traceback.format_exception(error)}
        return partial(_resume, task, _FAIL, failure, error)
    if not isinstance(event, BaseTaskEndEvent):
        return partial(
            _resume, task, deferral.method_name, {**arguments, "event": _as_if_stored(event.payload)}, reported
        )
    for key, value in (event.xcoms or {}).items():
        task.xcoms.push(key, value)
    if event.task_instance_state == "skipped":
        raise AirflowSkipException("The trigger skipped the item")
    if event.task_instance_state != "success":
        raise AirflowException(f"the trigger {type(trigger).__name__} failed the item")
    return _nothing


async def _first_event(trigger: Any, is_timed_out: Callable[[], bool]) -> tuple[Any, Exception | None]:
    """Return the event, and the error that the trigger was handling when it yielded that."""
    events = trigger.run()
    try:
        async for event in events:
            # Most triggers end with `except Exception as e: yield TriggerEvent({"message": str(e)})`.
            variables = frame.f_locals.values() if (frame := getattr(events, "ag_frame", None)) else ()
            return event, next((each for each in variables if isinstance(each, Exception)), None)
        raise RuntimeError(f"{type(trigger).__name__} ended without an event")
    except asyncio.CancelledError:
        if not is_timed_out():
            await _logging_errors(trigger.on_kill)
        raise
    finally:
        with suppress(Exception):
            await events.aclose()
        await _logging_errors(trigger.cleanup)


async def _triggered_run(task: IndexedTask, request: Any) -> Step:
    dag_id, run_id = request.trigger_dag_id, request.dag_run_id
    if not await dag_runs.start_run(request):
        kind = AirflowSkipException if request.skip_when_already_exists else AirflowFailException
        raise kind(f"the run {run_id} of {dag_id} exists already")
    task.xcoms.push("trigger_run_id", run_id)
    if request.wait_for_completion and request.deferrable:
        trigger = pkgutil.resolve_name(_RUN_TRIGGER)(
            dag_id,
            request.allowed_states + request.failed_states,
            run_ids=[run_id],
            poll_interval=request.poke_interval,
        )
        return await _deferred(task, TaskDeferred(trigger=trigger, method_name="execute_complete"))
    while request.wait_for_completion:
        await asyncio.sleep(request.poke_interval)
        state = await dag_runs.state_of_run(dag_id, run_id)
        if state in request.failed_states:
            raise AirflowException(f"the run {run_id} of {dag_id} is in the failed state {state}")
        if state in request.allowed_states:
            break
    return _nothing


async def _logging_errors(method: Callable[[], Any]) -> None:
    try:
        await method()
    except Exception:
        log.exception("%s failed", method.__qualname__)


def _class_of(trigger: Any, path: str) -> Any:
    # A class in a Dag file has no path by which a triggerer could import it, but it is at hand here.
    return type(trigger) if path.rpartition(".")[2] == type(trigger).__name__ else pkgutil.resolve_name(path)


def _as_if_stored(value: Any) -> Any:
    return serde.deserialize(serde.serialize(value))


def _resume(task: IndexedTask, method: str, arguments: dict[str, Any], cause: Exception | None) -> Any:
    """The operator raises an error of its own. `ItemPolicy` looks for the trigger's among the causes of that."""
    try:
        return task.resume(method, arguments)
    except Exception as error:
        if error.__cause__ is None and cause is not None:
            error.__cause__ = cause
        raise


def _nothing() -> None:
    """The step of a task that has nothing left to do."""
