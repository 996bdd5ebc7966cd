"""Every request type of the installed SDK gets the answer it should."""

from __future__ import annotations

import asyncio
import json
import os
import typing
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from taskiter_conformance.protocol.case import Case
from taskiter_conformance.protocol.checks import EVERY_PAIRING, expect, expect_equal
from taskiter_conformance.protocol.job import Job
from taskiter_conformance.protocol.probe import Probe
from taskiter_conformance.proxy import Fault

NOT_EXERCISED = {
    "GetHITLDetailResponse": "only the triggerer sends it, and a task's supervisor has no handler for it",
    "UpdateHITLDetail": "only the triggerer sends it, and a task's supervisor has no handler for it",
}

ENDINGS = {
    "SucceedTask": "success",
    "TaskState": "skipped",
    "RetryTask": "up_for_retry",
    "DeferTask": "deferred",
    "RescheduleTask": "up_for_reschedule",
    "AwaitInputTask": "awaiting_input",
}
"""A task can end only once, so each of these is a case of its own. The values are the states that they lead to."""


def expect_all_covered(installed: Iterable[str], exercised: Iterable[str]) -> None:
    missing = sorted({*installed} - {*exercised, *ENDINGS, *NOT_EXERCISED})
    expect(not missing, f"the suite neither exercises nor excuses the request types {', '.join(missing)}")


class _Asker:
    """Sends requests, checks a field of each reply, and remembers the types."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.exercised: set[str] = set()

    def __call__(self, request: str, expected: str | None, field: str = "", value: Any = None, /, **fields: Any) -> Any:
        self.exercised.add(request)
        reply = self._probe.send(request, **fields)
        expect_equal(reply and type(reply).__name__, expected, f"the reply to {request}")
        if field:
            expect_equal(getattr(reply, field), value, f"{field} in the reply to {request}")
        return reply


def every_request(probe: Probe) -> None:
    from airflow.sdk.execution_time.comms import ToSupervisor

    installed = {model.__name__ for model in typing.get_args(typing.get_args(ToSupervisor)[0])}
    ask = _Asker(probe)
    for some_requests in (_xcoms, _variables, _state_stores, _assets, _runs, _task_instance):
        some_requests(probe, ask)
    if "SetExecutionTimeout" in installed:
        ask("SetExecutionTimeout", None, timeout_seconds=600)
    if "UpdateDagRunNote" in installed:
        ask("UpdateDagRunNote", "OKResponse", ti_id=probe.ti.id, note="noted")
    expect_all_covered(installed, ask.exercised)


def _xcoms(probe: Probe, ask: _Asker) -> None:
    xcom = probe.xcom("key")
    ask("SetXCom", None, value={"é": [1, 2.5, None]}, **xcom)
    ask("GetXCom", "XComResult", "value", {"é": [1, 2.5, None]}, **xcom)
    ask("GetXComCount", "XComCountResponse", "len", 1, **xcom)
    ask("GetXComSequenceItem", "XComSequenceIndexResult", "root", {"é": [1, 2.5, None]}, offset=0, **xcom)
    everything = {"start": None, "stop": None, "step": None}
    ask("GetXComSequenceSlice", "XComSequenceSliceResult", "root", [{"é": [1, 2.5, None]}], **everything, **xcom)
    ask("DeleteXCom", None, **xcom)
    ask("GetXCom", "XComResult", "value", None, **xcom)


def _variables(probe: Probe, ask: _Asker) -> None:
    key = probe.ti.run_id
    ask("PutVariable", None, key=key, value="put", description=None)
    ask("GetVariable", "VariableResult", "value", "put", key=key)
    ask("GetVariableKeys", "VariableKeysResult", "keys", [key], prefix=key)
    ask("DeleteVariable", "OKResponse", key=key)
    ask("GetVariable", "ErrorResponse", key=key)
    ask("GetConnection", "ConnectionResult", "password", "its-password", conn_id="connection")
    ask("MaskSecret", None, value="masked-by-request")
    descriptor = ask("ResendLoggingFD", "SentFDs").fds[0]
    os.write(descriptor, b'{"level": "info", "event": "its-password and masked-by-request are hidden"}\n')
    os.close(descriptor)


def _state_stores(probe: Probe, ask: _Asker) -> None:
    key = probe.ti.run_id
    stores: list[tuple[str, str, dict[str, Any], dict[str, Any]]] = [
        ("TaskStateStore", "TaskStateStoreResult", {"ti_id": probe.ti.id}, {"expires_at": None}),
        ("AssetStateStoreByName", "AssetStateStoreResult", {"name": "asset"}, {}),
        ("AssetStateStoreByUri", "AssetStateStoreResult", {"uri": "x://asset/"}, {}),
    ]
    for store, result, owner, options in stores:
        for removal, fields in (("Delete", {"key": key}), ("Clear", {})):
            ask(f"Set{store}", "OKResponse", key=key, value=[store], **owner, **options)
            ask(f"Get{store}", result, "value", [store], key=key, **owner)
            ask(f"{removal}{store}", "OKResponse", **fields, **owner)
            ask(f"Get{store}", "ErrorResponse", key=key, **owner)


def _assets(probe: Probe, ask: _Asker) -> None:
    ask("GetAssetByName", "AssetResult", "uri", "x://asset/", name="asset")
    ask("GetAssetByUri", "AssetResult", "name", "asset", uri="x://asset/")
    ask("GetAssetsByAlias", "AssetsByAliasResult", "assets", [], alias_name="alias")
    ask("GetAssetEventByAsset", "AssetEventsResult", "asset_events", [], name="asset", uri=None)
    ask("GetAssetEventByAssetAlias", "AssetEventsResult", "asset_events", [], alias_name="alias")
    ask("ValidateInletsAndOutlets", "InactiveAssetsResult", "inactive_assets", [], ti_id=probe.ti.id)


def _runs(probe: Probe, ask: _Asker) -> None:
    dag, run = {"dag_id": probe.ti.dag_id}, probe.ti.run_id
    ask("GetDag", "DagResult", "dag_id", probe.ti.dag_id, **dag)
    ask("TriggerDagRun", "OKResponse", run_id=f"{run}_child", conf={"from": run}, **dag)
    ask("GetDagRun", "DagRunResult", "conf", {"from": run}, run_id=f"{run}_child", **dag)
    ask("GetDagRunState", "DagRunStateResult", "state", "running", run_id=run, **dag)
    ask("GetDRCount", "DRCount", "count", 2, run_ids=[run, f"{run}_child"], **dag)
    ask("GetPreviousDagRun", "PreviousDagRunResult", "dag_run", None, logical_date=datetime.now(UTC), **dag)
    ask("GetPrevSuccessfulDagRun", "PrevSuccessfulDagRunResult", "start_date", None, ti_id=probe.ti.id)
    ask("GetPreviousTI", "PreviousTIResult", "task_instance", None, task_id="absent", **dag)
    ask("SkipDownstreamTasks", None, tasks=["downstream"])
    ask("GetTICount", "TICount", "count", 2, run_ids=[run], **dag)
    states = {run: {"probe": "running", "downstream": "skipped"}}
    ask("GetTaskStates", "TaskStatesResult", "task_states", states, run_ids=[run], **dag)
    crumbs = ask("GetTaskBreadcrumbs", "TaskBreadcrumbsResult", run_id=run, **dag).breadcrumbs
    expect_equal([crumb["task_id"] for crumb in crumbs], ["downstream"], "the list of finished tasks")


def _task_instance(probe: Probe, ask: _Asker) -> None:
    ask("SetRenderedFields", None, rendered_fields={"field": "rendered"})
    ask("SetRenderedMapIndex", None, rendered_map_index="label")
    ask("GetTaskRescheduleStartDate", "TaskRescheduleStartDate", "start_date", None, ti_id=probe.ti.id)
    question = {"ti_id": probe.ti.id, "options": ["yes"], "subject": "Well?", "params": {}, "assigned_users": []}
    ask("CreateHITLDetailPayload", "HITLDetailRequestResult", "subject", "Well?", **question)


def every_request_outside(job: Job) -> None:
    job.start()
    job.expect_end("success")
    expect("*** and *** are hidden" in job.log(), "the line sent on the new logging descriptor is missing or unmasked")
    stored = [json.loads(put.body) for put in job.proxy.exchanges("PUT */rtif") if put.status == 201]
    expect({"field": "rendered"} in stored, "the rendered fields did not reach the server")
    if job.proxy.exchanges("*note*"):
        expect_equal(job.run.stack.api("GET", job.run.path)["note"], "noted", "the run's note")


def ending(probe: Probe) -> None:
    now = datetime.now(UTC)
    fields: dict[str, dict[str, Any]] = {
        "SucceedTask": {"end_date": now, "task_outlets": [], "outlet_events": []},
        "TaskState": {"state": "skipped", "end_date": now},
        "RetryTask": {"end_date": now},
        "DeferTask": {"classpath": "a.Trigger", "trigger_kwargs": {}, "next_method": "resume", "next_kwargs": {}},
        "RescheduleTask": {"reschedule_date": now + timedelta(days=1), "end_date": now},
        "AwaitInputTask": {"next_method": "resume", "next_kwargs": {}},
    }

    async def write_and_end() -> None:
        write = probe.asend("SetXCom", value=1, **probe.xcom("slow"))
        await asyncio.gather(write, probe.asend(probe.argument, **fields[probe.argument]))

    asyncio.run(write_and_end())
    os._exit(0)  # Before the runner sends a terminal state of its own.


def ending_outside(state: str, job: Job) -> None:
    job.proxy.add(Fault("POST */slow", delay=0.2))
    job.start()
    job.expect_end(state)
    write, end = job.proxy.exchanges("POST */slow")[-1], job.proxy.exchanges("PATCH */state")[0]  # Either may repeat.
    expect(write.answered and write.answered < end.arrived, "the terminal state overtook an earlier write")


CASES = (
    Case("every request type", EVERY_PAIRING, every_request, every_request_outside),
    *(
        Case(f"{name} after a slow write", EVERY_PAIRING, ending, partial(ending_outside, state), name)
        for name, state in ENDINGS.items()
    ),
)
