"""Task instances and their stored values, through Airflow's REST API. Needs nothing of ours on the server."""

from __future__ import annotations

import asyncio
import ipaddress
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import httpx

from taskiter_runner.core import packing
from taskiter_runner.report import KEY
from taskiter_runner.report.format import Report, UnreadableReport, decode
from taskiter_runner.storage import past_tries
from taskiter_runner.storage.keys import final_key

T = TypeVar("T")

Instance = dict[str, Any]
"""A task instance as REST describes it."""

SHARES_SUFFIX = "__shares"
ENDED = {"success", "failed", "skipped", "upstream_failed", "removed"}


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

    @property
    def dag_path(self) -> str:
        return f"/dags/{quote(self.dag_id, safe='')}"

    def tab_address(self, base_url: str) -> str:
        dag, run, task = (quote(part, safe="") for part in (self.dag_id, self.run_id, self.task_id))
        mapped = f"/mapped/{self.map_index}" if self.map_index >= 0 else ""
        return f"{base_url.rstrip('/')}/dags/{dag}/runs/{run}/tasks/{task}{mapped}/plugin/taskiter"


class Rest:
    """``client`` has the server's base address and a login."""

    def __init__(self, client: httpx.AsyncClient) -> None:
        self._client = client
        self._at_once = asyncio.Semaphore(4)
        self._version: str | None = None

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

    async def shares(self, task: Task) -> list[Instance]:
        """Return the instances that run a spread task's items, or none if it is not spread."""
        shares_id = task.task_id.removesuffix(SHARES_SUFFIX) + SHARES_SUFFIX
        return await self.mapped_instances(task._replace(task_id=shares_id)) if task.map_index < 0 else []

    async def tries(self, instance: Instance) -> dict[int, Instance]:
        """Return, by number, what Airflow has noted of the instance's tries that have begun."""
        task = task_of(instance)
        mapped = f"/{task.map_index}" if task.map_index >= 0 else ""
        page = await self._get(f"{_path(task)}{mapped}/tries", task.region) or {}
        return {each["try_number"]: each for each in page.get("task_instances", ())[::-1] if each["state"]}

    async def started_since(self, task: Task, moment: str) -> set[str]:
        """Return the ids of the run's tasks of which some have started after then. Of very many, it is the first."""
        page = await self._get(_path(task).rpartition("/")[0], {"start_date_gte": moment, "limit": 100}) or {}
        return {each["task_id"] for each in page.get("task_instances", ())}

    async def report(self, instance: Instance) -> Report | None:
        """Return the report of the instance's present try or, while it waits for a retry, of the try that failed."""
        waiting = instance["state"] == "up_for_retry"
        if report := await self._stored_report(xcoms := self.xcoms(instance), await xcoms.last(KEY)):
            # An instance gets a new id at every retry and clear.
            if report.ti_id == instance["id"] or (waiting and report.try_number == instance["try_number"]):
                return report
        # From 3.4 the waiting instance has the next try's number already, and no XComs.
        elif waiting and (past := await self.past_try(instance, instance["try_number"] - 1)):
            return decode(past.report)
        return None

    async def past_try(self, instance: Instance, try_number: int) -> past_tries.PastTry | None:
        """None unless that try reached its items, and is among the last."""
        for key in past_tries.keys_to_read(try_number):
            try:
                past = (whole := await self.state(instance).whole(key)) and past_tries.read(whole)
            except ValueError as error:
                raise UnreadableReport(f"What is stored of try {try_number} can't be read: {error}") from None
            if past and past.try_number == try_number:
                return past
        return None

    async def log(self, instance: Instance, try_number: int) -> AsyncIterator[bytes]:
        """Yield the lines of a try's log as they arrive, each a record in JSON."""
        path = f"/api/v2{_path(task_of(instance))}/logs/{try_number}"
        query = {**_which(instance), "full_content": True}
        async with self._client.stream("GET", path, params=query, headers={"Accept": "application/x-ndjson"}) as answer:
            if not answer.is_success:
                await answer.aread()
                _body_of(answer)
            begun = b""
            async for chunk in answer.aiter_bytes():
                *lines, begun = (begun + chunk).split(b"\n")
                for line in lines:
                    yield line
            yield begun

    def xcoms(self, instance: Instance) -> Values:
        return Values(self, instance, "xcomEntries")

    def state(self, instance: Instance) -> Values:
        return Values(self, instance, "state-store")

    async def clear_keeps_state(self) -> bool:
        """Say whether clearing a task keeps its state store, and so its checkpoint, without being asked to."""
        return await self._is_3_3()

    async def clears_renew_id(self) -> bool:
        """Say whether an instance that has been cleared, and is yet to be scheduled, gets a new id by another clear."""
        return await self._is_3_3()

    async def queued_at(self, task: Task) -> str | None:
        """Return when the Dag run was last queued. Every clear in it moves that."""
        run = await self._get(f"{task.dag_path}/dagRuns/{quote(task.run_id, safe='')}", {})
        return run["queued_at"] if run else None

    async def is_paused(self, task: Task) -> bool:
        return bool((await self._get(task.dag_path, {}) or {}).get("is_paused"))

    async def is_state_store_custom(self, task: Task) -> bool | None:
        """Say whether tasks keep their state where REST does not look. Only a server with our tab tells."""
        answer = await self._client.get(f"/taskiter{task.dag_path}/server.json")
        try:
            return bool(answer.json()["has_custom_state_store"])
        except (ValueError, LookupError, TypeError):
            return None

    async def _is_3_3(self) -> bool:
        if self._version is None:
            self._version = (await self._get("/version", {}) or {}).get("version", "")
        return self._version.startswith("3.3.")

    async def _stored_report(self, store: Values, first: Any) -> Report | None:
        try:
            whole = await store.completed(first)
        except ValueError as error:
            raise UnreadableReport(f"The stored report is damaged: {error}") from None
        return None if whole is None else decode(whole)

    async def _latest_pass(self, task: Task) -> Instance | None:
        query = {"task_id": task.task_id, "order_by": "-id", "limit": 1}  # Ids grow with time.
        page = await self._get(_path(task).rpartition("/")[0], query)
        return next((one for one in page["task_instances"] if one["map_index"] < 0), None) if page else None

    async def _get(self, path: str, params: Mapping[str, Any]) -> dict[str, Any] | None:
        return await self.request("GET", path, params)

    async def request(
        self, method: str, path: str, params: Mapping[str, Any], json: Any = None
    ) -> dict[str, Any] | None:
        """None if there is nothing to read or to delete there."""
        async with self._at_once:
            response = await self._client.request(method, f"/api/v2{path}", params=dict(params), json=json)
        if response.status_code == 204 or (response.status_code == 404 and method in ("GET", "DELETE")):
            return None
        return _body_of(response)


class Values:
    """One task instance's XComs or task state, as the database holds them."""

    def __init__(self, rest: Rest, instance: Instance, store: str) -> None:
        self._rest = rest
        self._path = f"{_path(task_of(instance))}/{store}"
        self._instance = instance
        self._which = _which(instance)

    async def get(self, key: str) -> Any:
        found = await self._rest.request("GET", self._address(key), self._which)
        return found and found["value"]

    async def whole(self, key: str) -> Any:
        """Return a value that may be in pieces, or None. Raises `ValueError`."""
        return await self.completed(await self.get(key))

    async def last(self, key: str) -> Any:
        """For the report or the account: return the first piece, and if the try has ended, that of its last."""
        first, instance = await self.get(key), self._instance
        if instance["state"] not in (*ENDED, "up_for_retry") or not instance["try_number"]:
            return first
        if isinstance(first, dict) and first.get("state") != "running" and first.get("ti_id") == instance["id"]:
            return first
        return await self.get(final_key(key, instance["try_number"])) or first

    async def completed(self, first: Any) -> Any:
        """Return the value that begins with this piece. Raises `ValueError`."""
        return packing.unpack([first, *await asyncio.gather(*map(self.get, packing.further_keys(first)))])

    async def set(self, key: str, value: Any) -> None:
        await self._rest.request("PUT", self._address(key), self._which, {"value": value})

    async def delete(self, key: str) -> None:
        await self._rest.request("DELETE", self._address(key), self._which)

    async def listing(self, offset: int, limit: int) -> tuple[list[str], int]:
        """Return some of the keys, in their order, and how many there are."""
        page = await self._rest.request("GET", self._path, {**self._which, "offset": offset, "limit": limit}) or {}
        entries = page.get("xcom_entries") or page.get("task_state_store") or []
        return [entry["key"] for entry in entries], page.get("total_entries", 0)

    def _address(self, key: str) -> str:
        return f"{self._path}/{quote(key, safe='')}"


def with_rest(url: str, login: str | httpx.Auth, work: Callable[[Rest], Awaitable[T]]) -> T:
    """For a caller that has no event loop. A ``login`` that is text is a token."""
    headers, auth = ({"Authorization": f"Bearer {login}"}, None) if isinstance(login, str) else ({}, login)
    is_direct = url.startswith("http://") and is_loopback(url)  # A proxy would get the login in clear.

    async def connect_and_work() -> T:
        async with httpx.AsyncClient(
            base_url=url, headers=headers, auth=auth, timeout=30, trust_env=not is_direct
        ) as client:
            return await work(Rest(client))

    return asyncio.run(connect_and_work())


def is_loopback(url: str) -> bool:
    host = httpx.URL(url).host
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def task_of(instance: Instance) -> Task:
    region = {name: instance[name] for name in ("region_id", "region_index") if instance.get(name) is not None}
    return Task(instance["dag_id"], instance["dag_run_id"], instance["task_id"], instance["map_index"], region)


def _which(instance: Instance) -> Mapping[str, Any]:
    return task_of(instance).region or {"map_index": instance["map_index"]}


def _body_of(response: httpx.Response) -> dict[str, Any]:
    try:
        body: dict[str, Any] = response.json()
    except ValueError:
        status = 500 if response.status_code == 500 else 502  # Airflow's own 500 is plain text.
        raise RestError(status, f"{response.url} answered {response.status_code}, and not with JSON") from None
    if not response.is_success:
        raise RestError(response.status_code, f"Airflow answered {response.status_code}: {body.get('detail')}")
    return body


def _path(task: Task) -> str:
    return f"{task.dag_path}/dagRuns/{quote(task.run_id, safe='')}/taskInstances/{quote(task.task_id, safe='')}"
