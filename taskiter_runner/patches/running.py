"""The wrappers on the runner's path. Every task imports this module, so it imports almost nothing."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from taskiter_runner.indexed.current import CURRENT


def export_context_to_env(self: Any) -> None:
    from airflow.sdk.execution_time.context import context_to_airflow_vars

    os.environ.update(context_to_airflow_vars(self.get_template_context(), in_env_var_format=True))


def enforces_execution_timeout(self: Any) -> bool:
    return bool(self.task.execution_timeout)


def current_context(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    task = CURRENT.get()
    return wrapped(*args, **kwargs) if task is None else task.context


def push_result(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> None:
    ti = kwargs["ti"] if "ti" in kwargs else args[1]
    if not hasattr(ti.task, "confirm_success"):
        wrapped(*args, **kwargs)


def report_success(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    ti = kwargs["ti"] if "ti" in kwargs else args[1]
    if not hasattr(ti.task, "confirm_success"):
        return wrapped(*args, **kwargs)
    assets = ti.task.confirm_success()
    message, state = wrapped(*args, **kwargs)
    assets.add_to(message)
    return message, state
