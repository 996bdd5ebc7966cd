"""Writes the report straight to the metadata database, past any XCom or state backend, where REST can read it."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import SetTaskStateStore, SetXCom

from taskiter_runner.core import packing
from taskiter_runner.report import KEY
from taskiter_runner.report.format import PACKED_FIELDS
from taskiter_runner.sdk.features import airflow_version

_RETRY_WAIT = timedelta(days=2)
"""Airflow caps a retry's delay at one day by default."""


def write(ti: Any, report: Any) -> None:
    """Store an encoded report for the task instance."""
    pieces = _pieces(report)
    address = {"dag_id": ti.dag_id, "run_id": ti.run_id, "task_id": ti.task_id, "map_index": ti.map_index}
    for key, piece in pieces:
        task_runner.SUPERVISOR_COMMS.send(SetXCom(key=key, value=piece, **address))
    # From 3.4 a try's XComs are out of sight as soon as it is up for retry, which is just when someone will look.
    if report["state"] in ("failed", "stopped") and ti.try_number <= ti.max_tries and airflow_version() != "3.3":
        expiry = datetime.now(UTC) + _RETRY_WAIT
        for key, piece in pieces:
            task_runner.SUPERVISOR_COMMS.send(SetTaskStateStore(ti_id=ti.id, key=key, value=piece, expires_at=expiry))


def _pieces(report: Any) -> list[tuple[str, Any]]:
    """Return what to store, by key. The first piece comes last, so that a reader who finds it finds them all."""
    if packing.fits(report, packing.MOST_BYTES):
        return [(KEY, report)]
    first, *others = packing.pack(report, KEY, keep=report.keys() - PACKED_FIELDS, most=packing.MOST_BYTES)
    if others and report["state"] == "running" and (failures := report["failures"]):
        # The next live report would overwrite the further pieces under a reader.
        cut = sorted({*report["cut"], "failures"})
        return _pieces({**report, "failures": failures[: len(failures) // 2], "cut": cut})
    return [*zip(packing.further_keys(first), others, strict=True), (KEY, first)]
