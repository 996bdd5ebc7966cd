"""XComs: the configured backend, and the requests that read and write them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

from airflow.sdk import get_current_context
from airflow.sdk.bases import xcom as xcom_base
from airflow.sdk.exceptions import AirflowRuntimeError
from airflow.sdk.execution_time import comms, task_runner
from airflow.sdk.execution_time import xcom as configured

from taskiter_runner.core.graph import SKIP_KEY
from taskiter_runner.core.packing import TooLarge
from taskiter_runner.sdk import background, features

T = TypeVar("T")

RETURN_KEY = "return_value"
HAS_LOOPS = "previous_iteration" in comms.GetXComSequenceSlice.model_fields


def send(message: Any) -> Any:
    return task_runner.SUPERVISOR_COMMS.send(message)


@contextmanager
def size_refusals() -> Iterator[None]:
    """Turn the HTTP status 413 into `TooLarge`."""
    try:
        yield
    except AirflowRuntimeError as error:
        detail = error.error.detail or {}
        # Unless the answer is JSON, and a proxy's is not, the supervisor passes on only httpx's message.
        if detail.get("status_code") == 413 or str(detail.get("message")).startswith("Client error '413 "):
            raise TooLarge("the API server, or a proxy before it, refused a write as too large (HTTP 413)") from error
        raise


def is_default_backend() -> bool:
    return _backend() is xcom_base.BaseXCom


def backend_fits() -> bool:
    return is_default_backend() or features.works(features.XCOM_BACKENDS)


def check_backend() -> None:
    if not backend_fits():
        features.require(features.XCOM_BACKENDS)


async def awaited(read: Callable[..., T], *args: Any) -> T:
    """Return what a blocking function that reads XComs does, without blocking the loop."""
    return await background.awaited(read, *args, has_own_io=not is_default_backend())


def store(ti: Any, key: str, value: Any) -> Any:
    """Hand a value to the backend and return what it wants kept in the database. Keys must not repeat."""
    check_backend()
    if _chooses_its_methods():
        return _backend()._store(vars(xcom_base)["_own_coordinate"](ti), ti.map_index, key, value)
    return _backend().serialize_value(value=value, key=key, **_address(ti))


def load(stored: Any) -> Any:
    """Return the value for what `store` returned."""
    check_backend()
    return (_backend()._load if _chooses_its_methods() else _backend().deserialize_value)(SimpleNamespace(value=stored))


def purge(key: str, stored: Any) -> None:
    """Have the backend delete whatever `store` made outside the database."""
    _backend().purge(comms.XComResult(key=key, value=stored))


def put_stored(ti: Any, key: str, stored: Any) -> None:
    with size_refusals():
        send(comms.SetXCom(key=key, value=stored, **_address(ti)))


def delete_stored(ti: Any, key: str) -> None:
    """Remove it from the database, and leave the backend out of it."""
    send(comms.DeleteXCom(key=key, **_address(ti)))


def delete(ti: Any, key: str) -> None:
    _backend().delete(key=key, **_address(ti))


def push(ti: Any, key: str, value: Any, mapped_length: int | None = None) -> None:
    task_runner._xcom_push(ti, key, value, mapped_length=mapped_length)


def skip_downstream(ti: Any, task_ids: list[str], now: list[str | tuple[str, int]]) -> None:
    """Skip task instances now, and leave the note by which the scheduler skips these tasks again after a clear."""
    put_stored(ti, SKIP_KEY, {"skipped": task_ids})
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


def fetch_one_stored(
    dag_id: str, run_id: str, task_id: str, key: str, map_index: int, *, prior_dates: bool = False
) -> Any:
    """None if that instance has stored nothing under the key."""
    address: dict[str, Any] = {"dag_id": dag_id, "run_id": run_id, "task_id": task_id, "key": key}
    return send(comms.GetXCom(map_index=map_index, include_prior_dates=prior_dates, **address)).value


def slice_reader(sequence: Any) -> Callable[[int, int], list[Any]]:
    """Return a function that fetches part of a `LazyXComSequence`, and that does not keep it alive."""
    source = sequence._xcom_arg
    address = (source.operator.dag_id, sequence._ti.run_id, source.operator.task_id, source.key)
    previous_pass = reads_previous_pass(sequence)
    return lambda start, stop: fetch_stored(*address, start, stop, previous_pass=previous_pass)


def reads_previous_pass(sequence: Any) -> bool:
    """Say whether a `LazyXComSequence` is a ``loop.previous``."""
    return getattr(sequence, "_previous_iteration", False)


def address_of(sequence: Any) -> tuple[str, str, str]:
    """Return the Dag id, the task id and the key that a `LazyXComSequence` reads."""
    source = sequence._xcom_arg
    return source.operator.dag_id, source.operator.task_id, source.key


def is_iterated(dag_id: str, task_id: str) -> bool:
    """Say whether the running task's Dag has such a task, and it iterates."""
    try:
        dag = get_current_context()["dag"]
    except (RuntimeError, KeyError):
        return False
    return dag.dag_id == dag_id and getattr(type(dag.task_dict.get(task_id)), "is_taskiter_node", False)


def register_serializer(class_name: str, serialize: Callable[[Any], tuple[Any, str, int, bool]]) -> None:
    from airflow.sdk import serde

    def if_readable(value: Any) -> tuple[Any, str, int, bool]:
        features.require(features.PASSING_ON)
        return serialize(value)

    serde._serializers[class_name] = SimpleNamespace(serialize=if_readable)  # type: ignore[assignment]


def _backend() -> Any:
    return configured.XCom


def _chooses_its_methods() -> bool:
    """From Airflow 3.4, a custom backend may have another pair, and only Airflow knows which counts."""
    return not is_default_backend() and hasattr(_backend(), "_store")


def _address(ti: Any) -> dict[str, Any]:
    return {"dag_id": ti.dag_id, "task_id": ti.task_id, "run_id": ti.run_id, "map_index": ti.map_index}
