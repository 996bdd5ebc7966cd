"""The wrappers through which any task reads an iterated task's result, or passes it on."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from taskiter_runner.storage.keys import PUSHING, RECORD_CLASS, RESULT_CLASS, STEP_CLASS, Origin
from taskiter_runner.storage.results.opening import has_mark, is_lost_object, may_be_elsewhere, opened


def get_one(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    return _one_opened(wrapped(*args, **kwargs), kwargs)


def get_all(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    return _all_opened(wrapped(*args, **kwargs), kwargs)


async def aget_one(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    value = await wrapped(*args, **kwargs)
    return await _off_the_loop(_one_opened, value, kwargs) if _may_open(value, kwargs) else value


async def aget_all(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    values = await wrapped(*args, **kwargs)
    has_marks = any(_may_open(value, kwargs) for value in (values if type(values) is list and values else [None]))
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
    return wrapped(*args, **kwargs) or (*args, *kwargs.values())[0] in (RESULT_CLASS, RECORD_CLASS, STEP_CLASS)


def resolve_zip(wrapped: Callable[..., Any], zipped: Any, args: Any, kwargs: Any) -> Any:
    result = wrapped(*args, **kwargs)
    if "taskiter_runner.storage.results.iterable" in sys.modules:  # Otherwise no result has been read.
        from taskiter_runner.sdk.xcom_args import sequences_under
        from taskiter_runner.storage.results.iterable import refuse_gaps

        for sequence in sequences_under(result):
            refuse_gaps(sequence)
    return result


def _origin(request: dict[str, Any]) -> Origin:
    address = (request[name] for name in ("dag_id", "task_id", "key", "run_id"))
    return Origin(*address)._replace(
        map_index=request.get("map_index"), prior_dates=request.get("include_prior_dates", False)
    )


def _may_open(value: Any, request: dict[str, Any]) -> bool:
    origin = _origin(request)
    return may_be_elsewhere(origin) if value is None else has_mark(value) or is_lost_object(value, origin)


def _one_opened(value: Any, request: dict[str, Any]) -> Any:
    return opened(value, _origin(request), previous_pass=request.get("_previous_iteration", False))


def _all_opened(values: Any, request: dict[str, Any]) -> Any:
    if not values:
        return values if (found := _one_opened(None, request)) is None else [found]
    if type(values) is not list:
        return values
    pairs = [(value, value if value is None else _one_opened(value, request)) for value in values]
    return [result for value, result in pairs if result is not None or value is None] or None


async def _off_the_loop(function: Callable[..., Any], *args: Any) -> Any:
    """Opening a long handle takes requests."""
    from taskiter_runner.sdk import xcoms

    return await xcoms.awaited(function, *args)
