"""Reads task instances and their stored reports from Airflow's REST API. Needs nothing of ours on the server."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx

from taskiter_runner.core import packing
from taskiter_runner.report import KEY
from taskiter_runner.report.format import Report, decode

Instance = dict[str, Any]
"""A task instance as REST describes it."""


class RestError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Task(NamedTuple):
    """The address of a task instance."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int = -1
    region: Mapping[str, Any] = {}
    """On Airflow 3.4, ``region_id`` and ``region_index`` choose a pass of a Dag loop."""

    def __str__(self) -> str:
        index = f"[{self.map_index}]" if self.map_index >= 0 else ""
        return f"{self.task_id}{index} in run {self.run_id} of {self.dag_id}"

    def tab_address(self, base_url: str) -> str:
        dag, run, task = (quote(part, safe="") for part in (self.dag_id, self.run_id, self.task_id))
        mapped = f"/mapped/{self.map_index}" if self.map_index >= 0 else ""
        return f"{base_url.rstrip('/')}/dags/{dag}/runs/{run}/tasks/{task}{mapped}/plugin/taskiter"


class Rest:
    """``client`` has the server's base address and a login."""

    def __init__(self, client: httpx.AsyncClient) -> None:
        self._client = client
        self._at_once = asyncio.Semaphore(4)

    async def instance(self, task: Task) -> Instance | None:
        mapped = f"/{task.map_index}" if task.map_index >= 0 else ""
        try:
            return await self._get(_path(task) + mapped, task.region)
        except RestError as error:
            # A task in a Dag loop has an instance for each pass, and Airflow asks which is meant.
            if error.status == 400 and not mapped and (latest := await self._latest_pass(task)):
                return latest
            raise

    async def mapped_instances(self, task: Task) -> list[Instance]:
        found: list[Instance] = []
        while page := await self._get(f"{_path(task)}/listMapped", {"offset": len(found), "order_by": "map_index"}):
            found += page["task_instances"]
            if not page["task_instances"] or len(found) >= page["total_entries"]:
                break
        return [instance for instance in found if instance["map_index"] >= 0]

    async def report(self, instance: Instance) -> Report | None:
        """Return the report of the instance's present try or, while it waits for a retry, of the try that failed."""
        task = Task(instance["dag_id"], instance["dag_run_id"], instance["task_id"])
        region = {name: instance[name] for name in ("region_id", "region_index") if instance.get(name) is not None}
        which = region or {"map_index": instance["map_index"]}
        waiting = instance["state"] == "up_for_retry"
        if report := await self._stored_report(f"{_path(task)}/xcomEntries", which):
            # An instance gets a new id at every retry and clear.
            if report.ti_id == instance["id"] or (waiting and report.try_number == instance["try_number"]):
                return report
        # From 3.4 the waiting instance has the next try's number already, and no XComs.
        elif waiting:
            report = await self._stored_report(f"{_path(task)}/state-store", which)
            if report and report.try_number == instance["try_number"] - 1:
                return report
        return None

    async def clear_keeps_state(self) -> bool:
        """Say whether clearing a task keeps its state store, and so its checkpoint, without being asked to."""
        answer = await self._get("/version", {})
        return answer is not None and answer["version"].startswith("3.3.")

    async def _stored_report(self, store: str, which: Mapping[str, Any]) -> Report | None:
        if not (first := await self._get(f"{store}/{KEY}", which)):
            return None
        try:
            keys = packing.further_keys(first["value"])
        except ValueError:
            keys = []  # Decoding says what is wrong.
        others = [await self._get(f"{store}/{quote(key, safe='')}", which) for key in keys]
        return decode(first["value"], *(entry["value"] for entry in others if entry))

    async def _latest_pass(self, task: Task) -> Instance | None:
        query = {"task_id": task.task_id, "order_by": "-id", "limit": 1}  # Ids grow with time.
        page = await self._get(_path(task).rpartition("/")[0], query)
        return next((one for one in page["task_instances"] if one["map_index"] < 0), None) if page else None

    async def _get(self, path: str, params: Mapping[str, Any]) -> dict[str, Any] | None:
        async with self._at_once:
            response = await self._client.get(f"/api/v2{path}", params=dict(params))
        if response.status_code == 404:
            return None
        try:
            body: dict[str, Any] = response.json()
        except ValueError:
            raise RestError(502, f"{response.url} answered {response.status_code}, and not with JSON") from None
        if not response.is_success:
            raise RestError(response.status_code, f"Airflow answered {response.status_code}: {body.get('detail')}")
        return body


def _path(task: Task) -> str:
    dag, run, task_id = (quote(part, safe="") for part in (task.dag_id, task.run_id, task.task_id))
    return f"/dags/{dag}/dagRuns/{run}/taskInstances/{task_id}"
