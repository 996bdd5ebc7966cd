"""The wrappers on the runner's path. Every task imports this module, so it imports almost nothing."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from taskiter_runner.core import current


def export_context_to_env(self: Any) -> None:
    from airflow.sdk.execution_time.context import context_to_airflow_vars

    os.environ.update(context_to_airflow_vars(self.get_template_context(), in_env_var_format=True))


def enforces_execution_timeout(self: Any) -> bool:
    return bool(self.task.execution_timeout)


def current_context(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    if current.is_iterating:
        from taskiter_runner.core.ambient.threads import may_work_for_any_item

        if may_work_for_any_item():
            raise RuntimeError(
                "get_current_context() can't tell which item is meant: this thread, asyncio task or process is shared "
                "by items, or has outlived its own. Pass it what it needs from the context, or submit to a "
                "ThreadPoolExecutor"
            )
    task = current.CURRENT.get()
    return wrapped(*args, **kwargs) if task is None else task.context


def execute_task(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    given = {**dict(zip(("context", "ti", "log"), args, strict=False)), **kwargs}
    if not _is_iterated((ti := given["ti"]).task):
        return wrapped(*args, **kwargs)
    from taskiter_runner.sdk import execution

    def execute(context: Any) -> Any:
        given["log"].info("::endgroup::")  # The UI folds away all that comes before this line.
        return ti.task.execute(context=context)

    return copy_context().run(execution.call, ti, given["context"], execute)


def push_result(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> None:
    ti = kwargs["ti"] if "ti" in kwargs else args[1]
    if not _is_iterated(ti.task):
        wrapped(*args, **kwargs)


def report_success(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    ti = kwargs["ti"] if "ti" in kwargs else args[1]
    if not _is_iterated(ti.task):
        return wrapped(*args, **kwargs)
    assets = ti.task.confirm_success()
    message, state = wrapped(*args, **kwargs)
    assets.add_to(message)
    return message, state


def _is_iterated(operator: Any) -> bool:
    return getattr(type(operator), "is_taskiter_node", False)
