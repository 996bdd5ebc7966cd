"""The wrappers through which any task reads an iterated task's result, or passes it on."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from taskiter_runner.results.marks import HANDLE_MARK, PUSHING, RESULT_CLASS, Origin


def opened(value: Any, origin: Origin, *, previous_pass: bool = False) -> Any:
    """Return an XCom's value, or if it is the handle of a result, that result."""
    if not _has_mark(value) or not _is_handle(value, origin):
        return value
    from taskiter_runner.results.iterable import open_result

    return open_result(value, previous_pass=previous_pass)


def opened_from(sequence: Any, value: Any) -> Any:
    """The same for a value of a `LazyXComSequence`."""
    if not _has_mark(value):
        return value
    from taskiter_runner.sdk import xcoms

    return opened(value, Origin(*xcoms.address_of(sequence)))


def get_one(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    return _one_opened(wrapped(*args, **kwargs), kwargs)


def get_all(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    return _all_opened(wrapped(*args, **kwargs), kwargs)


async def aget_one(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    value = await wrapped(*args, **kwargs)
    return await _off_the_loop(_one_opened, value, kwargs) if _has_mark(value) else value


async def aget_all(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    values = await wrapped(*args, **kwargs)
    has_marks = type(values) is list and any(map(_has_mark, values))
    return await _off_the_loop(_all_opened, values, kwargs) if has_marks else values


def xcom_push(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    token = PUSHING.set(args[0] if args else kwargs["ti"])
    try:
        return wrapped(*args, **kwargs)
    finally:
        PUSHING.reset(token)


async def axcom_push(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    token = PUSHING.set(args[0] if args else kwargs["ti"])
    try:
        return await wrapped(*args, **kwargs)
    finally:
        PUSHING.reset(token)


def allow_result_class(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    return wrapped(*args, **kwargs) or RESULT_CLASS in (*args, *kwargs.values())


def resolve_zip(wrapped: Callable[..., Any], zipped: Any, args: Any, kwargs: Any) -> Any:
    result = wrapped(*args, **kwargs)
    if "taskiter_runner.results.iterable" in sys.modules:  # Otherwise no result has been read.
        from taskiter_runner.results.iterable import refuse_gaps
        from taskiter_runner.sdk.xcom_args import sequences_under

        for sequence in sequences_under(result):
            refuse_gaps(sequence)
    return result


def _has_mark(value: Any) -> bool:
    return type(value) is dict and HANDLE_MARK in value


def _is_handle(value: dict[str, Any], origin: Origin) -> bool:
    """A handle names the task that it is stored under. One too damaged for that is known by where it is."""
    from taskiter_runner.sdk import xcoms

    if (value.get("dag_id"), value.get("task_id")) == (origin.dag_id, origin.task_id):
        return True
    return origin.key == xcoms.RETURN_KEY and xcoms.is_iterated(origin.dag_id, origin.task_id)


def _one_opened(value: Any, request: dict[str, Any]) -> Any:
    origin = Origin(request["dag_id"], request["task_id"], request["key"])
    return opened(value, origin, previous_pass=request.get("_previous_iteration", False))


def _all_opened(values: Any, request: dict[str, Any]) -> Any:
    return [_one_opened(value, request) for value in values] if type(values) is list else values


async def _off_the_loop(function: Callable[..., Any], *args: Any) -> Any:
    """Opening a long handle takes requests."""
    from taskiter_runner.offload import offloaded

    return await offloaded(function, *args)
