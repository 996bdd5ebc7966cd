"""One Dag run: watching it, reading what it left, and steering it."""

from __future__ import annotations

import json
import subprocess
import uuid
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import psutil

from taskiter_conformance.stack.deployment import Deployment
from taskiter_conformance.stack.processes import StackError

_THIS_RUN = "dag_id = :dag_id AND run_id = :run_id"


class Run:
    """
    A Dag run on a stack.

    A ``task`` argument is a task id, or ``"task_id[3]"`` for an instance of a mapped task. Waiting polls the database,
    since polling the API server would slow the tasks down.
    """

    def __init__(self, stack: Deployment, dag_id: str, run_id: str) -> None:
        self.stack = stack
        self.dag_id = dag_id
        self.run_id = run_id
        self.path = f"/dags/{dag_id}/dagRuns/{quote(run_id)}"
        """The run's address, for `Stack.api`."""
        self._rows: list[Any] = []
        self._instances: dict[str, dict[str, Any]] = {}

    def __repr__(self) -> str:
        return f"<run {self.run_id} of {self.dag_id}>"

    # -- Watching

    @property
    def state(self) -> str:
        return str(self._sql(f"SELECT state FROM dag_run WHERE {_THIS_RUN}")[0].state)

    @property
    def instances(self) -> dict[str, dict[str, Any]]:
        """The task instances as REST describes them, by task."""
        rows = self._sql(f"SELECT id, state, try_number, pid, end_date FROM task_instance WHERE {_THIS_RUN}")
        if rows != self._rows:
            found = self._pages(f"{self.path}/taskInstances", "task_instances")
            self._rows, self._instances = rows, {_name(instance): instance for instance in found}
        return self._instances

    @property
    def states(self) -> dict[str, str | None]:
        return {task: instance["state"] for task, instance in self.instances.items()}

    @property
    def tries(self) -> dict[str, int]:
        return {task: instance["try_number"] for task, instance in self.instances.items()}

    def wait(self, timeout: float = 240) -> Self:
        """Wait until the run has ended and its supervisors have too, so that callbacks have run and logs are whole."""

        def ended() -> bool:
            if self.state not in ("success", "failed"):
                return False
            ids = {row.id for row in self._sql(f"SELECT id FROM task_instance WHERE {_THIS_RUN}")}
            return not any(self._supervisor(str(uuid.UUID(str(id_)))) for id_ in ids)

        try:
            self.stack.wait_until(ended, f"{self} to end", timeout)
        except TimeoutError as error:
            raise TimeoutError(f"{error}; its tasks are {self.states}") from None
        return self

    def wait_for(self, task: str, *states: str | None, try_number: int = 0, timeout: float = 240) -> Self:
        """Wait until a task is in one of the states, on at least the given try."""

        def reached() -> bool:
            instance = self.instances.get(task)
            return bool(instance and instance["state"] in states and instance["try_number"] >= try_number)

        self.stack.wait_until(reached, f"{task} of {self} to be in {states}", timeout)
        return self

    # -- Reading

    def xcom(self, task: str, key: str = "return_value") -> Any:
        """Return an XCom as the JSON that is stored, also from object storage on local files. KeyError if none is."""
        task_id, map_index = _split(task)
        address = f"/api/v2{self.path}/taskInstances/{task_id}/xcomEntries/{quote(key)}"
        response = self.stack.http.get(address, params={"map_index": map_index})
        if response.status_code == 404:
            raise KeyError(f"{task} has no XCom {key!r}\n{self.explain()}")
        value = response.raise_for_status().json()["value"]
        storage = self.stack.env.get("AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_PATH")
        if storage and isinstance(value, str) and value.startswith(storage):
            return json.loads(Path(value.removeprefix("file://")).read_bytes())
        return value

    def xcom_keys(self, task: str) -> list[str]:
        task_id, map_index = _split(task)
        entries = self._pages(f"{self.path}/taskInstances/{task_id}/xcomEntries", "xcom_entries")
        return sorted(entry["key"] for entry in entries if entry["map_index"] == map_index)

    def log_records(self, task: str, try_number: int | None = None) -> list[dict[str, Any]]:
        """Return the structured log of one try, or of all tries in order."""
        task_id, map_index = _split(task)
        folder = self.stack.home / "logs" / f"dag_id={self.dag_id}" / f"run_id={self.run_id}" / f"task_id={task_id}"
        files = (folder / f"map_index={map_index}" if map_index >= 0 else folder).glob(
            f"attempt={try_number or '*'}.log"
        )
        # A triggerer writes to attempt=1.log.trigger.3.log.
        in_order = sorted(files, key=lambda file: (int(file.name.partition("=")[2].partition(".")[0]), file.name))
        return [json.loads(line) for file in in_order for line in file.read_bytes().split(b"\n")[:-1]]

    def log(self, task: str, try_number: int | None = None) -> str:
        """Return the log as text: each message, with its fields and exceptions."""
        return "\n".join(map(_as_text, self.log_records(task, try_number)))

    def requests(self, task: str) -> Counter[str]:
        """Count the Execution API requests of a task's latest try by route, such as ``GET /variables/{...}``."""
        caller = self.instances[task]["id"]
        return Counter(route for sender, route, _ in self.stack.requests.read() if sender == caller)

    def seconds(self, *task_ids: str) -> float:
        """Return the time that Airflow records from the first start to the last end of these tasks' instances."""
        instances = [instance for instance in self.instances.values() if instance["task_id"] in task_ids]
        start = min(datetime.fromisoformat(instance["start_date"]) for instance in instances)
        end = max(datetime.fromisoformat(instance["end_date"]) for instance in instances)
        return (end - start).total_seconds()

    def explain(self) -> str:
        """Describe the run for a failure message: its states, and the end of each failed task's log."""
        failed = [task for task, state in self.states.items() if state in ("failed", "up_for_retry")]
        logs = [f"--- {task}\n{self.log(task)[-4000:]}" for task in failed[:3]]
        return "\n".join([f"{self} is {self.state}: {self.states}", *logs])

    # -- Steering

    def clear(self, *tasks: str, **options: Any) -> Self:
        """Clear tasks, or with none the whole run. ``options`` are REST's, such as ``include_downstream=True``."""
        options = {"dry_run": False, "only_failed": False, **options}
        if tasks:
            task_ids = [_split(task) if "[" in task else task for task in tasks]
            body = {"dag_run_id": self.run_id, "task_ids": task_ids, **options}
            self.stack.api("POST", f"/dags/{self.dag_id}/clearTaskInstances", json=body)
        else:
            self.stack.api("POST", f"{self.path}/clear", json=options)
        return self

    def resume(self, *tasks: str) -> Self:
        """Clear tasks and keep their task state, which from Airflow 3.4 on has to be asked for."""
        return self.clear(
            *tasks, **({} if version("apache-airflow-core").startswith("3.3") else {"keep_task_state": True})
        )

    def mark(self, task: str, state: str = "failed") -> Self:
        task_id, map_index = _split(task)
        address = f"{self.path}/taskInstances/{task_id}" + (f"/{map_index}" if map_index >= 0 else "")
        self.stack.api("PATCH", address, json={"new_state": state})
        return self

    def change_xcom(self, task: str, value: Any) -> Self:
        """Give a task another result, without running it again."""
        task_id, map_index = _split(task)
        address = f"{self.path}/taskInstances/{task_id}/xcomEntries/return_value"
        self.stack.api("PATCH", address, json={"value": value, "map_index": map_index})
        return self

    def process(self, task: str) -> psutil.Process:
        """Wait until a task is running and return its process. That process's parent is the supervisor."""
        return psutil.Process(self.wait_for(task, "running").instances[task]["pid"])

    # -- Running a task without the executor

    def workload(self, task: str) -> str:
        """Queue a task's next try, whatever its upstreams' states, and return the JSON an executor would be given."""
        task_id, map_index = _split(task)
        body = {"dag_id": self.dag_id, "run_id": self.run_id, "task_id": task_id, "map_index": map_index}
        response = self.stack.http.post(
            "/stack/workload", json=body, headers={"stack-key": self.stack.env["STACK_KEY"]}
        )
        if response.is_error:
            raise StackError(f"no workload for {task} of {self}: {response.text}")
        return response.text

    def execute(
        self,
        task: str,
        *,
        api_url: str | None = None,
        env: Mapping[str, str] | None = None,
        python: str | Path | None = None,
        **options: Any,
    ) -> subprocess.Popen[bytes]:
        """
        Start a task's next try through ``execute_workload`` and return the supervisor's process.

        The run must be held, or the stack without a scheduler. ``api_url`` stands in for `Stack.url`, for instance a
        proxy's. ``options`` are Popen's; by default the output goes to ``stack.output("supervisor")``.
        """
        server = {"AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{(api_url or self.stack.url).rstrip('/')}/execution/"}
        command = ["-m", "airflow.sdk.execution_time.execute_workload", "--json-string", self.workload(task)]
        python = python or self.stack.python["worker"]
        return self.stack.spawn("supervisor", python, *command, env={**server, **(env or {})}, **options)

    def _sql(self, statement: str) -> list[Any]:
        return self.stack.sql(statement, dag_id=self.dag_id, run_id=self.run_id)

    def _pages(self, path: str, field: str) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        while True:
            page = self.stack.api("GET", path, params={"limit": 100, "offset": len(found)})[field]
            found += page
            if len(page) < 100:
                return found

    def _supervisor(self, instance_id: str) -> bool:
        """Say whether the executor's supervisor of a task instance is still at work."""
        with suppress(FileNotFoundError, ValueError, psutil.NoSuchProcess):
            pid = int((self.stack.notes / "supervisors" / instance_id).read_text())
            return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
        return False


def _name(instance: dict[str, Any]) -> str:
    return f"{instance['task_id']}[{instance['map_index']}]" if instance["map_index"] >= 0 else instance["task_id"]


def _split(task: str) -> tuple[str, int]:
    task_id, _, index = task.partition("[")
    return task_id, int(index.removesuffix("]")) if index else -1


_NOISE = {"event", "timestamp", "level", "logger", "filename", "lineno", "error_detail"}
_NOISE |= {"ti_id", "dag_id", "run_id", "task_id", "try_number", "map_index"}


def _as_text(record: dict[str, Any]) -> str:
    fields = (f"{name}={value}" for name, value in record.items() if name not in _NOISE)
    return "\n".join([" ".join([str(record.get("event", "")), *fields]), *_traceback(record.get("error_detail", []))])


def _traceback(chain: list[dict[str, Any]]) -> list[str]:
    lines = []
    for error in reversed(chain):
        lines += [f"  {frame['filename']}:{frame['lineno']} in {frame['name']}" for frame in error["frames"]]
        lines += [f"{error['exc_type']}: {error['exc_value']}", *error.get("exc_notes", [])]
        lines += [line for member in error.get("exceptions", []) for line in _traceback(member)]
    return lines
