"""The wrappers that let items share lookups. Outside an iteration they call straight through."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from taskiter_runner.core import current

_masking = threading.RLock()


def get_connection(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    if current.lookups is None or _is_callers_own(*args, **kwargs):
        return wrapped(*args, **kwargs)
    return current.lookups.get(("connection", *args, *kwargs.values()), lambda: wrapped(*args, **kwargs))


def aget_connection(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    if current.lookups is None or _is_callers_own(*args, **kwargs):
        return wrapped(*args, **kwargs)
    return current.lookups.aget(("connection", *args, *kwargs.values()), lambda: wrapped(*args, **kwargs))


def get_variable(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    if current.lookups is None or _is_in_environment(*args, **kwargs):
        return wrapped(*args, **kwargs)
    return current.lookups.get(_variable(*args, **kwargs), lambda: wrapped(*args, **kwargs))


def aget_variable(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    if current.lookups is None or _is_in_environment(*args, **kwargs):
        return wrapped(*args, **kwargs)
    return current.lookups.aget(_variable(*args, **kwargs), lambda: wrapped(*args, **kwargs))


def change_variable(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    try:
        return wrapped(*args, **kwargs)
    finally:
        _forget_variable(*args, **kwargs)


async def achange_variable(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    try:
        return await wrapped(*args, **kwargs)
    finally:
        _forget_variable(*args, **kwargs)


def mask_secret(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> None:
    masked = set() if current.lookups is None else current.lookups.masked
    if (secret := repr((args, kwargs))) not in masked:
        wrapped(*args, **kwargs)
        masked.add(secret)


async def amask_secret(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> None:
    masked = set() if current.lookups is None else current.lookups.masked
    if (secret := repr((args, kwargs))) not in masked:
        await wrapped(*args, **kwargs)
        masked.add(secret)


def add_mask(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    with _masking:
        return wrapped(*args, **kwargs)


def _is_callers_own(conn_id: str) -> bool:
    """Say whether an item may have set this connection for itself, as ``Connection.test_connection()`` does."""
    from airflow.sdk.execution_time.context import _preset_connections

    return _preset_connections.get() is not None or f"AIRFLOW_CONN_{str(conn_id).upper()}" in os.environ


def _is_in_environment(key: str, *_: Any, **__: Any) -> bool:
    return f"AIRFLOW_VAR_{str(key).upper()}" in os.environ


def _variable(key: str, deserialize_json: bool) -> tuple[str, str, bool]:
    return "variable", key, bool(deserialize_json)


def _forget_variable(key: str, *_: Any, **__: Any) -> None:
    if current.lookups is not None:
        current.lookups.forget(_variable(key, False))
        current.lookups.forget(_variable(key, True))


def _start_afresh_in_child() -> None:
    """A forked child has none of the threads that may hold the lock or be in the middle of a lookup."""
    global _masking
    _masking, current.lookups = threading.RLock(), None


os.register_at_fork(after_in_child=_start_afresh_in_child)
