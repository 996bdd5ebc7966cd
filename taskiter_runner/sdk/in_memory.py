"""Running one task instance under the supervisor of ``dag.test()``, with memory in place of the API server."""

from __future__ import annotations

import os
import signal
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import Any

from airflow.sdk import TaskInstanceState
from airflow.sdk.exceptions import ErrorType
from airflow.sdk.execution_time import comms
from airflow.sdk.execution_time.supervisor import InProcessTestSupervisor

RUN_ID = "unit_test"

XComs = dict[tuple[str, str], dict[int, Any]]
"""What is stored, by task id and key, and then by map index."""

_ONLY_SHOWN_OR_SCHEDULED = (
    *("MaskSecret", "SetExecutionTimeout", "SetRenderedFields", "SetRenderedMapIndex", "SkipDownstreamTasks"),
    *("RetryTask", "SucceedTask", "TaskState"),
)


class _Server:
    """Answers one request at a time."""

    def __init__(self, xcoms: XComs) -> None:
        self._xcoms = xcoms
        self._state: dict[str, Any] = {}
        self._variables: dict[str, str | None] = {}

    def answer(self, request: Any) -> Any:
        kind = type(request).__name__
        if "XCom" in kind:
            return self._of_xcoms(request, self._xcoms.setdefault((request.task_id, request.key), {}))
        match request:
            case comms.SetTaskStateStore(key=key, value=value):
                self._state[key] = value
            case comms.GetTaskStateStore(key=key) if key in self._state:
                return comms.TaskStateStoreResult(value=self._state[key])
            case comms.GetTaskStateStore():
                return comms.ErrorResponse(error=ErrorType.TASK_STORE_NOT_FOUND)
            case comms.DeleteTaskStateStore(key=key):
                self._state.pop(key, None)
            case comms.PutVariable(key=key, value=value):
                self._variables[key] = value
            case comms.GetVariable(key=key) if key in self._variables:
                return comms.VariableResult(key=key, value=self._variables[key])
            case comms.GetVariable():
                return comms.ErrorResponse(error=ErrorType.VARIABLE_NOT_FOUND)
            case comms.GetVariableKeys(prefix=prefix):
                keys = [key for key in self._variables if key.startswith(prefix or "")]
                return comms.VariableKeysResult(keys=keys, total_entries=len(keys))
            case comms.DeleteVariable(key=key):
                self._variables.pop(key, None)
                return comms.OKResponse(ok=True)
            case comms.GetConnection():
                return comms.ErrorResponse(error=ErrorType.CONNECTION_NOT_FOUND)
            case comms.GetTaskStates():
                return comms.TaskStatesResult(task_states={})
            case comms.GetTaskBreadcrumbs():
                return comms.TaskBreadcrumbsResult(breadcrumbs=[])
            case comms.ValidateInletsAndOutlets():
                return comms.InactiveAssetsResult(inactive_assets=[])
            case _ if kind not in _ONLY_SHOWN_OR_SCHEDULED:
                raise NotImplementedError(f"the request {kind} needs Airflow's database; run this task with dag.test()")
        return None

    def _of_xcoms(self, request: Any, stored: dict[int, Any]) -> Any:
        index = -1 if getattr(request, "map_index", None) is None else request.map_index
        match request:
            case comms.SetXCom():
                stored[index] = request.value
            case comms.DeleteXCom():
                stored.pop(index, None)
            case comms.GetXCom():
                return comms.XComResult(key=request.key, value=stored.get(index))
            case comms.GetXComCount():
                return comms.XComCountResponse(len=len(stored))
            case _:
                return comms.XComSequenceSliceResult(
                    root=[*stored.values()][request.start : request.stop : request.step]
                )
        return None


def run_once(
    task: Any, xcoms: XComs, conf: Mapping[str, Any], logical_date: datetime
) -> tuple[str, BaseException | None]:
    """Run a task's first and last try on the main thread, and return its state and error. It adds to ``xcoms``."""
    from airflow.sdk.api.datamodels._generated import TaskInstance, TIRunContext  # Only run_task() needs these.

    server = _Server(xcoms)

    class Supervisor(InProcessTestSupervisor):
        __slots__ = ()

        def _handle_request(self, msg: Any, log: Any, req_id: int) -> None:
            self.send_msg(server.answer(msg), request_id=req_id)

        def update_task_state_if_needed(self) -> None:
            """There is nobody to tell."""

    address: dict[str, Any] = {"dag_id": task.dag_id, "run_id": RUN_ID}
    from_server = TIRunContext(dag_run=_dag_run(address, conf, logical_date), max_tries=0)
    client: Any = SimpleNamespace(task_instances=SimpleNamespace(start=lambda *_: from_server))
    instance = TaskInstance(
        id=uuid.uuid4(), dag_version_id=uuid.uuid4(), task_id=task.task_id, try_number=1, map_index=-1, **address
    )
    with _process_restored():
        ended = Supervisor.start(what=instance, task=task, client=client)
    return TaskInstanceState(ended.state).value, ended.error


def _dag_run(address: dict[str, Any], conf: Mapping[str, Any], logical_date: datetime) -> Any:
    from airflow.sdk.api.datamodels._generated import DagRun, DagRunState, DagRunType

    return DagRun(
        **address,
        logical_date=logical_date,
        data_interval_start=logical_date,
        data_interval_end=logical_date,
        run_after=logical_date,
        start_date=datetime.now(UTC),
        end_date=None,
        run_type=DagRunType.MANUAL,
        state=DagRunState.RUNNING,
        conf=dict(conf),
        consumed_asset_events=[],
        partition_key=None,
    )


@contextmanager
def _process_restored() -> Iterator[None]:
    """The runner takes the process for its own."""
    handler = signal.getsignal(signal.SIGTERM)
    exported = _context_variables()
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        for name in _context_variables():
            del os.environ[name]
        os.environ.update(exported)


def _context_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("AIRFLOW_CTX_")}
