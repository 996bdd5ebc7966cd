"""
Writes the report straight to the metadata database, past any XCom or state backend, where REST can read it.

Every task that is retried imports this module, for `delete_xcom`.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import DeleteXCom, SetTaskStateStore, SetXCom

from taskiter_runner.patches.install import airflow_version
from taskiter_runner.report import KEY

_RETRY_WAIT = timedelta(days=2)
"""Airflow caps a retry's delay at one day by default."""


def write(ti: Any, report: Any) -> None:
    """Store an encoded report for the task instance."""
    address = {"dag_id": ti.dag_id, "run_id": ti.run_id, "task_id": ti.task_id, "map_index": ti.map_index}
    task_runner.SUPERVISOR_COMMS.send(SetXCom(key=KEY, value=report, **address))
    # From 3.4 a try's XComs are out of sight as soon as it is up for retry, which is just when someone will look.
    if report["state"] in ("failed", "stopped") and ti.try_number <= ti.max_tries and airflow_version() != "3.3":
        expiry = datetime.now(UTC) + _RETRY_WAIT
        task_runner.SUPERVISOR_COMMS.send(SetTaskStateStore(ti_id=ti.id, key=KEY, value=report, expires_at=expiry))


def delete_xcom(wrapped: Callable[..., None], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """``BaseXCom.delete``: a backend's ``purge`` may well raise on a value that it did not write."""
    if kwargs.get("key") == KEY and not args:
        task_runner.SUPERVISOR_COMMS.send(DeleteXCom(**kwargs))
    else:
        wrapped(*args, **kwargs)
