"""The wrapper that keeps a custom XCom backend away from the report. Every task that is retried imports this."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import DeleteXCom

from taskiter_runner.report import KEY


def delete_xcom(wrapped: Callable[..., None], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """``BaseXCom.delete``: a backend's ``purge`` may well raise on a value that it did not write."""
    if f"{kwargs.get('key')}.".startswith(f"{KEY}.") and not args:
        task_runner.SUPERVISOR_COMMS.send(DeleteXCom(**kwargs))
    else:
        wrapped(*args, **kwargs)
