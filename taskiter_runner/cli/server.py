"""What the commands that use Airflow's REST API share: their arguments, the login, and the ways that they fail."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable

import httpx

from taskiter_runner.report.format import UnreadableReport
from taskiter_runner.report.rest import RestError, Task
from taskiter_runner.storage.results.format import ResultUnavailable

LOGIN = "set AIRFLOW_CLI_TOKEN, or TASKITER_USERNAME and TASKITER_PASSWORD"


def add_task_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dag_id", metavar="DAG")
    parser.add_argument("run_id", metavar="RUN")
    parser.add_argument("task_id", metavar="TASK")
    parser.add_argument("--map-index", type=int, default=-1, metavar="N", help="one share, or one mapped task group")
    parser.add_argument(
        "--url",
        default=os.environ.get("AIRFLOW__API__BASE_URL") or "http://localhost:8080",
        help="the API server (default: $AIRFLOW__API__BASE_URL, else http://localhost:8080)",
    )


def add_try_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--try", type=int, dest="try_number", metavar="N", help="an earlier try, for its failures")


def run_logged_in(command: str, arguments: argparse.Namespace, work: Callable[[str, str, Task], int]) -> int:
    """Return the exit code of some work, which gets the server's address, a token and the task; or 2 if it fails."""
    task = Task(arguments.dag_id, arguments.run_id, arguments.task_id, arguments.map_index)
    url = arguments.url.rstrip("/").removesuffix("/api/v2")
    url = url if "://" in url else f"http://{url}"
    try:
        return work(url, _log_in(url), task)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        print(f"taskiter {command}: no answer from {url} ({error}); give the API server with --url", file=sys.stderr)
    except (RestError, UnreadableReport, ResultUnavailable) as error:
        print(f"taskiter {command}: {error}", file=sys.stderr)
    return 2


def _log_in(url: str) -> str:
    if token := os.environ.get("AIRFLOW_CLI_TOKEN", "").strip():
        return token
    if not (username := os.environ.get("TASKITER_USERNAME")):
        raise RestError(401, f"no login for {url}; {LOGIN}")
    login = {"username": username, "password": os.environ.get("TASKITER_PASSWORD", "")}
    response = httpx.post(f"{url}/auth/token", json=login, timeout=30)
    try:
        return str(response.json()["access_token"])
    except (ValueError, LookupError, TypeError):
        raise RestError(401, f"{url} refused the login of {username} with status {response.status_code}") from None
