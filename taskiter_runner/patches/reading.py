"""The wrappers through which any task reads an iterated task's result."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

HANDLE_MARK = "__taskiter_result__"
RESULT_CLASS = "taskiter_runner.XComIterable"


def opened(value: Any, *, previous_pass: bool = False) -> Any:
    """Return an XCom's value, or if it is the handle of a result, that result."""
    if type(value) is not dict or HANDLE_MARK not in value:
        return value
    from taskiter_runner.results.iterable import open_result

    return open_result(value, previous_pass=previous_pass)


def get_one(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    return opened(wrapped(*args, **kwargs), previous_pass=kwargs.get("_previous_iteration", False))


def get_all(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    return _all_opened(wrapped(*args, **kwargs))


async def aget_one(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    return opened(await wrapped(*args, **kwargs), previous_pass=kwargs.get("_previous_iteration", False))


async def aget_all(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    return _all_opened(await wrapped(*args, **kwargs))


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


def _all_opened(values: Any) -> Any:
    return [opened(value) for value in values] if type(values) is list else values
