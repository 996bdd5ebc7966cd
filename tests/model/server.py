"""Airflow's database, scheduler and Execution API for one Dag, as the installed minor version has them."""

import itertools
import json
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from airflow.sdk import __version__ as sdk_version
from airflow.sdk.api.datamodels._generated import DagRun, TIRunContext
from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
from airflow.sdk.execution_time import comms
from pydantic_core import to_json

DAG_ID, RUN_ID = "model", "run"
VERSION = "3" + sdk_version[1:]
HAS_ATTEMPTS = not VERSION.startswith("3.3.")
"""From 3.4 each try has a row of its own, with its XComs. It is made, and numbered, as soon as the try is due."""
ENDED = ("success", "failed", "skipped", "upstream_failed")
RUN_AFTER = datetime(2026, 1, 1, tzinfo=UTC)

_ONLY_SHOWN = ("MaskSecret", "SetExecutionTimeout", "SetRenderedFields", "SetRenderedMapIndex", "SkipDownstreamTasks")


class NotModelled(BaseException):
    """The product has asked for something that the stand-ins have to learn."""


@dataclass(eq=False)
class Instance:
    task_id: str
    map_index: int
    retries: int
    max_tries: int
    id: uuid.UUID
    state: str | None = None
    try_number: int = 0
    start_date: datetime | None = None
    end_date: datetime | None = None
    duration: float | None = None
    xcoms: dict = field(default_factory=dict)
    """Like `store`, it holds JSON text by key."""
    store: dict = field(default_factory=dict)
    past: list = field(default_factory=list)
    """The fields of its earlier tries."""

    def __str__(self):
        return self.task_id + (f"[{self.map_index}]" if self.map_index >= 0 else "")

    @property
    def is_due(self):
        return self.state in (None, "up_for_retry", "scheduled")


def refusal(**detail):
    return AirflowRuntimeError(comms.ErrorResponse(error=ErrorType.API_SERVER_ERROR, detail=detail))


class Server:
    """
    One Dag run. For one thread at a time.

    :param beside: Another run of the same Dag.
    """

    def __init__(self, run_id=RUN_ID, beside=None):
        self.run_id, self.state, self.date = run_id, "running", RUN_AFTER
        self.runs, self.variables = (beside.runs, beside.variables) if beside else ({}, {"region": "north"})
        self.runs[run_id] = self
        self.instances = {}
        self.clear_number, self.queued_at = 0, RUN_AFTER
        self.written = []
        """Each instance, key and value that has come through either API."""
        self._ticks = beside._ticks if beside else itertools.count(1)

    def now(self):
        """It gains speed, so that no two tries take equally long."""
        tick = next(self._ticks)
        return RUN_AFTER + timedelta(seconds=tick, microseconds=tick * tick)

    def of(self, task_id):
        return [each for (name, _), each in sorted(self.instances.items()) if name == task_id]

    # -- The scheduler and the user

    def add(self, task_id, map_index=-1, retries=0):
        self.instances[task_id, map_index] = made = Instance(task_id, map_index, retries, retries, self._new_id())
        return made

    def schedule(self, ti):
        if ti.state != "scheduled" and not (HAS_ATTEMPTS and ti.try_number):
            ti.try_number += 1
        ti.state = "scheduled"

    def start(self, ti):
        self.schedule(ti)
        ti.state, ti.start_date, ti.end_date, ti.duration = "running", self.now(), None, None
        return TIRunContext(
            dag_run=self.dag_run(),
            max_tries=ti.max_tries,
            should_retry=self._may_retry(ti),
            xcom_keys_to_clear=list(ti.xcoms),
        )

    def end(self, ti, state):
        ti.state, ti.start_date = state, ti.start_date or self.now()
        ti.end_date = ti.end_date or self.now()
        ti.duration = (ti.end_date - ti.start_date).total_seconds()
        if state == "up_for_retry":
            self._next_try(ti)

    def lose(self, ti):
        """Its process has gone without a word."""
        self.end(ti, "up_for_retry" if self._may_retry(ti) else "failed")

    def clear(self, instances, *, keep_state):
        self.clear_number, self.queued_at = self.clear_number + 1, self.now()
        for ti in instances:
            if not (HAS_ATTEMPTS and ti.state in (None, "up_for_retry")):
                self._next_try(ti)
            ti.max_tries = max(0, ti.try_number - HAS_ATTEMPTS) + ti.retries
            ti.state = None
            if HAS_ATTEMPTS and not keep_state:
                ti.store.clear()

    def dag_run(self):
        dates = ("logical_date", "data_interval_start", "data_interval_end", "run_after", "start_date")
        return DagRun(
            **dict.fromkeys(dates, self.date),
            dag_id=DAG_ID,
            run_id=self.run_id,
            end_date=None,
            clear_number=self.clear_number,
            run_type="manual",
            state="running",
            conf={},
            consumed_asset_events=[],
            partition_key=None,
        )

    def _may_retry(self, ti):
        return bool(ti.retries) and ti.try_number <= ti.max_tries

    def _next_try(self, ti):
        if all(each["try_number"] != ti.try_number for each in ti.past):
            ti.past.append(dict(vars(ti)))
        ti.id = self._new_id()
        if HAS_ATTEMPTS:
            ti.try_number += 1
            ti.xcoms, ti.start_date, ti.end_date, ti.duration = {}, None, None, None

    def _new_id(self):
        return uuid.UUID(int=next(self._ticks) << 80, version=4)

    # -- The Execution API

    def admit(self, ti, ti_id, request):
        """Return a function that carries a write out. Airflow checks the caller only as the request comes in."""
        is_xcom = "XCom" in (kind := type(request).__name__)
        if ti_id != ti.id and (HAS_ATTEMPTS or "Store" in kind):
            raise refusal(status_code=410 if HAS_ATTEMPTS else 404)
        if kind == "PutVariable":
            return lambda: self.variables.update({request.key: request.value})
        if kind == "DeleteVariable":
            return lambda: self.variables.pop(request.key, None)
        values = self._addressed(request).xcoms if is_xcom else ti.store
        if kind.startswith("Delete"):
            return lambda: values.pop(request.key, None)
        text = to_json(request.value)
        return lambda: self.put(ti, values, request.key, text)

    def put(self, ti, values, key, text):
        values[key] = text
        self.written.append((ti, key, text))

    def answer(self, ti, ti_id, request):
        """For all that is not a write."""
        match kind := type(request).__name__:
            case "GetTaskStateStore" if ti_id == ti.id and request.key in ti.store:
                return comms.TaskStateStoreResult(value=json.loads(ti.store[request.key]))
            case "GetTaskStateStore":
                return comms.ErrorResponse(error=ErrorType.TASK_STORE_NOT_FOUND)
            case "GetXCom":
                text = holder.xcoms.get(request.key) if (holder := self._addressed(request)) else None
                return comms.XComResult(key=request.key, value=text and json.loads(text))
            case "GetXComCount":
                return comms.XComCountResponse(len=len(self._sequence(request)))
            case "GetXComSequenceSlice":
                part = slice(request.start, request.stop, request.step)
                return comms.XComSequenceSliceResult(root=self._sequence(request)[part])
            case "GetXComSequenceItem" if -len(values := self._sequence(request)) <= request.offset < len(values):
                return comms.XComSequenceIndexResult(root=values[request.offset])
            case "GetXComSequenceItem":
                return comms.ErrorResponse(error=ErrorType.XCOM_NOT_FOUND)
            case "GetTaskStates":
                runs = [run for run in self.runs.values() if run.run_id in (request.run_ids or self.runs)]
                states = {run.run_id: {_state_key(each): each.state for each in run._chosen(request)} for run in runs}
                return comms.TaskStatesResult(task_states={run_id: own for run_id, own in states.items() if own})
            case "GetDRCount":
                runs = filter(None, map(self.runs.get, request.run_ids))
                return comms.DRCount(count=sum(run.state in request.states for run in runs))
            case "GetTICount":
                states = [each.state or "null" for each in self._chosen(request)]
                return comms.TICount(count=sum(not request.states or each in request.states for each in states))
            case "GetTaskBreadcrumbs":
                ended = [each for _, each in sorted(self.instances.items()) if each.state in ENDED]
                return comms.TaskBreadcrumbsResult(breadcrumbs=[_breadcrumb(each) for each in ended])
            case "GetVariable" if request.key in self.variables:
                return comms.VariableResult(key=request.key, value=self.variables[request.key])
            case "GetVariable":
                return comms.ErrorResponse(error=ErrorType.VARIABLE_NOT_FOUND)
            case "GetVariableKeys":
                keys = [key for key in self.variables if key.startswith(request.prefix)]
                return comms.VariableKeysResult(keys=keys, total_entries=len(keys))
            case "GetDagRun":
                return comms.DagRunResult(**self.dag_run().model_dump())
            case "ValidateInletsAndOutlets":
                return comms.InactiveAssetsResult(inactive_assets=[])
            case "SucceedTask" | "RetryTask":
                return self.end(ti, "success" if kind == "SucceedTask" else "up_for_retry")
            case _ if kind in _ONLY_SHOWN:
                return None
        raise NotModelled(f"the request {request!r}")

    def _addressed(self, request):
        run = self.runs.get(request.run_id)
        return run and run.instances.get((request.task_id, -1 if request.map_index is None else request.map_index))

    def _sequence(self, request):
        instances = self.runs[request.run_id].of(request.task_id) if request.run_id in self.runs else []
        return [json.loads(each.xcoms[request.key]) for each in instances if request.key in each.xcoms]

    def _chosen(self, request):
        return [
            each
            for each in self.instances.values()
            if (not request.task_ids or each.task_id in request.task_ids)
            and request.map_index in (None, each.map_index)
        ]


def _state_key(ti):
    return ti.task_id if ti.map_index < 0 else f"{ti.task_id}_{ti.map_index}"


def _breadcrumb(ti):
    return {"operator": "@task", **{name: vars(ti)[name] for name in ("task_id", "map_index", "state", "duration")}}
