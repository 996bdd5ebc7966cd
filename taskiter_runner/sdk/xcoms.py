"""XComs: the configured backend, and the requests that read and write them."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from airflow.sdk.bases import xcom as xcom_base
from airflow.sdk.execution_time import comms, task_runner
from airflow.sdk.execution_time import xcom as configured

RETURN_KEY = "return_value"


def send(message: Any) -> Any:
    return task_runner.SUPERVISOR_COMMS.send(message)


def is_default_backend() -> bool:
    return _backend() is xcom_base.BaseXCom


def store(ti: Any, key: str, value: Any) -> Any:
    """Hand a value to the backend and return what it wants kept in the database. Keys must not repeat."""
    if hasattr(_backend(), "_store"):
        return _backend()._store(vars(xcom_base)["_own_coordinate"](ti), ti.map_index, key, value)
    return _backend().serialize_value(value=value, key=key, **_address(ti))


def load(stored: Any) -> Any:
    """Return the value for what `store` returned."""
    return getattr(_backend(), "_load", _backend().deserialize_value)(SimpleNamespace(value=stored))


def purge(key: str, stored: Any) -> None:
    """Have the backend delete whatever `store` made outside the database."""
    _backend().purge(comms.XComResult(key=key, value=stored))


def put_stored(ti: Any, key: str, stored: Any) -> None:
    send(comms.SetXCom(key=key, value=stored, **_address(ti)))


def push(ti: Any, key: str, value: Any, mapped_length: int | None = None) -> None:
    task_runner._xcom_push(ti, key, value, mapped_length=mapped_length)


def skip_downstream(ti: Any, task_ids: list[str], now: list[str | tuple[str, int]]) -> None:
    """Skip task instances now, and leave the note by which the scheduler skips these tasks again after a clear."""
    task_runner._xcom_push_to_db(ti, "skipmixin_key", {"skipped": task_ids})
    send(comms.SkipDownstreamTasks(tasks=now))


def fetch_stored(
    dag_id: str, run_id: str, task_id: str, key: str, start: int | None, stop: int | None, *, previous_pass: bool
) -> list[Any]:
    """Return a slice of the values that a task's instances have stored under a key."""
    request: dict[str, Any] = {"dag_id": dag_id, "run_id": run_id, "task_id": task_id, "key": key}
    if previous_pass:
        request["previous_iteration"] = True
    reply = send(comms.GetXComSequenceSlice(start=start, stop=stop, step=None, **request))
    if not isinstance(reply, comms.XComSequenceSliceResult):
        raise RuntimeError(f"could not read the XCom {key!r} of {task_id}: {reply!r}")
    return reply.root


def slice_reader(sequence: Any) -> Callable[[int, int], list[Any]]:
    """Return a function that fetches part of a `LazyXComSequence`, and that does not keep it alive."""
    source = sequence._xcom_arg
    address = (source.operator.dag_id, sequence._ti.run_id, source.operator.task_id, source.key)
    previous_pass = getattr(sequence, "_previous_iteration", False)
    return lambda start, stop: fetch_stored(*address, start, stop, previous_pass=previous_pass)


def register_serializer(class_name: str, serialize: Callable[[Any], tuple[Any, str, int, bool]]) -> None:
    from airflow.sdk import serde

    serde._serializers[class_name] = SimpleNamespace(serialize=serialize)  # type: ignore[assignment]


def _backend() -> Any:
    return configured.XCom


def _address(ti: Any) -> dict[str, Any]:
    return {"dag_id": ti.dag_id, "task_id": ti.task_id, "run_id": ti.run_id, "map_index": ti.map_index}
