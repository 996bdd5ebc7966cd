"""``taskiter report``: an iterated task's progress and failures, through Airflow's REST API."""

from __future__ import annotations

import argparse
import os
import sys
from time import sleep

import httpx
import msgspec

from taskiter_runner.report import text
from taskiter_runner.report.format import UnreadableReport
from taskiter_runner.report.overview import Overview, fetch
from taskiter_runner.report.rest import RestError, Task

WATCH_SECONDS = 2
WATCH_FAILURES = 15
"""How many requests in a row may go unanswered while watching, for instance during a restart of the API server."""

_LOGIN = "set AIRFLOW_CLI_TOKEN, or TASKITER_USERNAME and TASKITER_PASSWORD"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"To log in, {_LOGIN}. Exits with 1 if the task failed, and with 2 if there is no report to show."
    parser.add_argument("dag_id", metavar="DAG")
    parser.add_argument("run_id", metavar="RUN")
    parser.add_argument("task_id", metavar="TASK")
    parser.add_argument("--map-index", type=int, default=-1, metavar="N", help="one share, or one mapped task group")
    parser.add_argument(
        "--url",
        default=os.environ.get("AIRFLOW__API__BASE_URL") or "http://localhost:8080",
        help="the API server (default: $AIRFLOW__API__BASE_URL, else http://localhost:8080)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every failed index")
    parser.add_argument("--watch", action="store_true", help="show progress on stderr until the task ends")


def run(arguments: argparse.Namespace) -> int:
    task = Task(arguments.dag_id, arguments.run_id, arguments.task_id, arguments.map_index)
    url = arguments.url.rstrip("/").removesuffix("/api/v2")
    url = url if "://" in url else f"http://{url}"
    try:
        token = _log_in(url)
        overview = fetch(url, token, task)
        if arguments.watch:
            overview = _watch(url, token, task, overview)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        print(f"taskiter report: no answer from {url} ({error}); give the API server with --url", file=sys.stderr)
        return 2
    except (RestError, UnreadableReport) as error:
        print(f"taskiter report: {error}", file=sys.stderr)
        return 2
    print(_as_json(overview) if arguments.json else _as_text(overview))
    if overview.report is None:
        return 2
    return 1 if overview.task_state == "failed" else 0


def _log_in(url: str) -> str:
    if token := os.environ.get("AIRFLOW_CLI_TOKEN", "").strip():
        return token
    if not (username := os.environ.get("TASKITER_USERNAME")):
        raise RestError(401, f"no login for {url}; {_LOGIN}")
    login = {"username": username, "password": os.environ.get("TASKITER_PASSWORD", "")}
    response = httpx.post(f"{url}/auth/token", json=login, timeout=30)
    try:
        return str(response.json()["access_token"])
    except (ValueError, LookupError, TypeError):
        raise RestError(401, f"{url} refused the login of {username} with status {response.status_code}") from None


def _watch(url: str, token: str, task: Task, overview: Overview) -> Overview:
    shown, failures, terminal = "", 0, sys.stderr.isatty()
    while not overview.finished:
        line = text.progress_bar(overview.report) if overview.report else overview.notes[0]
        if terminal:  # A line that wrapped could not be overwritten.
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 120
            print(f"\r{line[: width - 1]}\x1b[K", end="", file=sys.stderr, flush=True)
        elif line != shown:
            print(shown := line, file=sys.stderr, flush=True)
        sleep(WATCH_SECONDS)
        try:
            overview, failures = fetch(url, token, task), 0
        except (httpx.TransportError, RestError) as error:
            failures += 1
            if failures > WATCH_FAILURES or (isinstance(error, RestError) and error.status < 500):
                raise
    if terminal:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    return overview


def _as_json(overview: Overview) -> str:
    failed = list(overview.report.failed_indexes()) if overview.report else []
    return msgspec.json.encode({**msgspec.structs.asdict(overview), "failed_indexes": failed}).decode()


def _as_text(overview: Overview) -> str:
    lines = []
    if overview.report:
        lines += [text.progress_bar(overview.report), *text.summary(overview.report)]
    lines += ["Shares:"] if overview.shares else []
    for share in overview.shares:
        figures = "" if share.items is None else f", {share.done:,}/{share.items:,} done, {share.failed:,} failed"
        lines.append(f"  {share.map_index}: {share.task_state or 'not started'}{figures}")
    return "\n".join([*lines, *overview.notes, *filter(None, [overview.on_clear])])
