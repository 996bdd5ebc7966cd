"""The wrappers around the removal of the last try's XComs. Every task imports this, so it imports little."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import DeleteXCom

from taskiter_runner.storage.keys import BEGUN_KEY, FINAL_KEY, PAGE_KEY, RECORDS_KEY, REPORT_KEY

_PAST_THE_BACKEND = tuple(f"{key}." for key in (REPORT_KEY, RECORDS_KEY, FINAL_KEY, BEGUN_KEY))


def delete_xcom(wrapped: Callable[..., None], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """``BaseXCom.delete``: a backend's ``purge`` may well raise on a value that it did not write."""
    if f"{kwargs.get('key')}.".startswith(_PAST_THE_BACKEND) and not args:
        task_runner.SUPERVISOR_COMMS.send(DeleteXCom(**kwargs))
    else:
        wrapped(*args, **kwargs)


def spare_xcoms(wrapped: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = {**dict(zip(("ti", "context"), args, strict=False)), **kwargs}
    keys = getattr(getattr(given["ti"], "_ti_context_from_server", None), "xcom_keys_to_clear", None) or []
    if keys and type(given["ti"].task).__module__.startswith("taskiter_runner."):
        from taskiter_runner.storage.checkpoints.rerun import pages_to_spare

        pages = {key for key in keys if key.startswith(PAGE_KEY)}
        spared = pages and pages_to_spare(given["context"], pages)
        keys[:] = [key for key in keys if key not in spared and not key.startswith(BEGUN_KEY)]
    return wrapped(*args, **kwargs)
