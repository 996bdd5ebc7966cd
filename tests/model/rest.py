"""Airflow's REST API over a `Server`, and ``taskiter rerun`` as a user calls it."""

import argparse
import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from unittest import mock
from urllib.parse import unquote

import httpx
from pydantic_core import to_json

from taskiter_runner.cli import rerun

from .server import DAG_ID, HAS_ATTEMPTS, RUN_AFTER, RUN_ID, VERSION, NotModelled

_OWN_FIELDS = ("id", "task_id", "map_index", "state", "try_number", "max_tries", "start_date", "end_date", "duration")


class CommandKilled(BaseException):
    """Nothing that the command sends from now on arrives."""


class Rest:
    """Serves one command. The scheduler takes up the instances in ``schedulable`` soon after they are cleared."""

    def __init__(self, server, dag, mishap, schedulable):
        self._schedulable = schedulable
        self.cleared = []
        self._server = server
        self._dag = dag
        self._mishap = mishap
        self._is_killed = False

    def rerun(self, task_id, *options):
        """Return the command's exit code, or None if it was killed, and what it printed."""
        rerun.add_arguments(parser := argparse.ArgumentParser())
        arguments = parser.parse_args(
            [DAG_ID, self._server.run_id, task_id, "--url", "http://airflow.invalid", *options]
        )
        client = partial(httpx.AsyncClient, transport=httpx.MockTransport(self._carry))
        with (
            mock.patch.object(httpx, "AsyncClient", client),
            redirect_stdout(printed := io.StringIO()),
            redirect_stderr(printed),
        ):
            os.environ["AIRFLOW_CLI_TOKEN"] = "token"
            try:
                return rerun.run(arguments), printed.getvalue()
            except CommandKilled:
                return None, ""

    def _carry(self, request):
        body = json.loads(request.content) if request.content else {}
        mishap = None
        if request.url.path.endswith("/clearTaskInstances") and not body.get("dry_run", True):
            mishap, self._mishap = self._mishap, None
        self._is_killed |= mishap == "killed"
        if self._is_killed:
            raise CommandKilled
        if mishap == "request":
            raise httpx.ConnectError("refused")
        if not request.url.path.startswith("/api/v2/"):  # The server has no plugin.
            return httpx.Response(404, text="Not found")
        path = [unquote(part) for part in request.url.raw_path.decode().partition("?")[0].split("/")[3:]]
        status, answer = self._answer(request.method, path, request.url.params, body)
        content = b"" if status == 204 else to_json(answer)
        for each in self.cleared:
            if each in self._schedulable and each.state is None:
                self._server.schedule(each)
        self._is_killed = mishap == "dies"
        if mishap == "reply":
            raise httpx.ReadTimeout("timed out")
        return httpx.Response(status, content=content)

    def _answer(self, method, path, query, body):
        match method, path:
            case "GET", ["version"]:
                return 200, {"version": VERSION, "git_version": None}
            case "GET", ["dags", _]:
                return 200, {"dag_id": DAG_ID, "is_paused": False}
            case "GET", ["dags", _, "dagRuns", _]:
                return 200, {"dag_run_id": self._server.run_id, "state": "running", "queued_at": self._server.queued_at}
            case "POST", ["dags", _, "clearTaskInstances"]:
                return 200, _page("task_instances", [_described(vars(each)) for each in self._clear(body)], {})
            case "GET", ["dags", _, "dagRuns", _, "taskInstances", task_id, "listMapped"]:
                found = [_described(vars(each)) for each in self._server.of(task_id) if each.map_index >= 0]
                return (200, _page("task_instances", found, query)) if task_id in self._dag.task_dict else _MISSING
            case _, ["dags", _, "dagRuns", _, "taskInstances", task_id, *rest]:
                index = rest.pop(0) if rest and rest[0].isdecimal() else query.get("map_index", -1)
                ti = self._server.instances.get((task_id, int(index)))
                return self._of_instance(ti, method, rest, query, body) if ti else _MISSING
        raise NotModelled(f"{method} {'/'.join(path)}")

    def _of_instance(self, ti, method, path, query, body):
        match method, path:
            case "GET", []:
                return 200, _described(vars(ti))
            case "GET", ["tries"]:
                tries = [*ti.past, *([] if ti.state == "up_for_retry" else [vars(ti)])]
                return 200, _page("task_instances", [_described(each) for each in tries], {})
            case "GET", ["xcomEntries"]:
                return 200, _page("xcom_entries", [{"key": key} for key in sorted(ti.xcoms)], query)
            case "GET", ["state-store"]:
                return 200, _page("task_state_store", [_entry(ti.store, key) for key in sorted(ti.store)], query)
            case "GET", ["xcomEntries" | "state-store" as where, key]:
                values = ti.xcoms if where == "xcomEntries" else ti.store
                return (200, _entry(values, key)) if key in values else _MISSING
            case "PUT", ["state-store", key]:
                return 204, self._server.put(ti, ti.store, key, to_json(body["value"]))
            case "DELETE", ["state-store", key]:
                return 204, ti.store.pop(key, None)
        raise NotModelled(f"{method} {'/'.join(path)} of {ti}")

    def _clear(self, body):
        named = [(each, None) if isinstance(each, str) else tuple(each) for each in body["task_ids"]]
        if body.get("include_downstream"):
            below = [self._dag.get_task(task_id).get_flat_relative_ids(upstream=False) for task_id, _ in named]
            named += [(task_id, None) for task_id in set().union(*below)]
        instances = [
            each
            for (task_id, index), each in self._server.instances.items()
            if (task_id, None) in named or (task_id, index) in named
            if not body.get("only_failed", True) or each.state in ("failed", "upstream_failed")
        ]
        if not body.get("dry_run", True):
            self._server.clear(instances, keep_state=body.get("keep_task_state", False))
            self.cleared += instances
        return instances


_MISSING = 404, {"detail": "Not found"}


def _described(ti):
    return {
        **{name: ti[name] for name in _OWN_FIELDS},
        "dag_id": DAG_ID,
        "dag_run_id": RUN_ID,
        "logical_date": RUN_AFTER,
        "run_after": RUN_AFTER,
        "task_display_name": ti["task_id"],
        "operator": "@task",
        "note": None,
        "rendered_map_index": None,
        **({"in_loop": False} if HAS_ATTEMPTS else {}),
    }


def _entry(values, key):
    return {"key": key, "value": json.loads(values[key])}


def _page(name, entries, query):
    start = int(query.get("offset", 0))
    return {name: entries[start : start + int(query.get("limit", 50))], "total_entries": len(entries)}
