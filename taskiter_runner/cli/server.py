"""What the commands that use Airflow's REST API share: their arguments, the login, and the ways that they fail."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import AsyncGenerator, Callable

import httpx

from taskiter_runner.report.format import UnreadableReport
from taskiter_runner.report.rest import RestError, Task, is_loopback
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
        help="the API server; https is assumed unless it is on this machine (default: $AIRFLOW__API__BASE_URL, else http://localhost:8080)",
    )


def add_try_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--try", type=int, dest="try_number", metavar="N", help="an earlier try, for its failures")


def run_logged_in(command: str, arguments: argparse.Namespace, work: Callable[[str, Login, Task], int]) -> int:
    """Return the exit code of some work, which gets the server's address, a login and the task; or 2 if it fails."""
    task, url = Task(arguments.dag_id, arguments.run_id, arguments.task_id, arguments.map_index), arguments.url
    try:
        return work(url := address_in(url), Login(url), task)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        is_assumed = url.startswith("https://") and "://" not in arguments.url
        remedy = "give the API server with --url" + (", and begin that with http:// if it has no TLS" * is_assumed)
        print(f"taskiter {command}: no answer from {url} ({error}); {remedy}", file=sys.stderr)
    except (RestError, UnreadableReport, ResultUnavailable) as error:
        print(f"taskiter {command}: {error}", file=sys.stderr)
    return 2


def address_in(text: str) -> str:
    """Without a scheme, it is https unless the login would stay on this machine."""
    url = text.strip().rstrip("/").removesuffix("/api/v2")
    if "://" in url:
        return url
    url = url.removeprefix("//")
    return f"http://{url}" if is_loopback(f"http://{url}") else f"https://{url}"


class Login(httpx.Auth):
    """A token, and with a user's name and password a new one whenever the server no longer takes it."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._token = os.environ.get("AIRFLOW_CLI_TOKEN", "").strip()
        self._username = os.environ.get("TASKITER_USERNAME")
        if not (self._token or self._username):
            raise RestError(401, f"no login for {url}; {LOGIN}")

    async def async_auth_flow(self, request: httpx.Request) -> AsyncGenerator[httpx.Request, httpx.Response]:
        if token := self._token:
            request.headers["Authorization"] = f"Bearer {token}"
            if not await _is_about_the_token(response := (yield request)):
                return
            if not self._username:
                raise RestError(
                    401,
                    f"{self._url} does not take AIRFLOW_CLI_TOKEN, which may have expired ({response.status_code}); "
                    "set a new one, or TASKITER_USERNAME and TASKITER_PASSWORD, with which the command renews it",
                )
        if self._token == token:  # Or another request has renewed it.
            login = {"username": self._username, "password": os.environ.get("TASKITER_PASSWORD", "")}
            response = yield httpx.Request("POST", f"{self._url}/auth/token", json=login, extensions=request.extensions)
            await response.aread()
            self._token = self._token_in(response)
        request.headers["Authorization"] = f"Bearer {self._token}"
        yield request

    def _token_in(self, response: httpx.Response) -> str:
        try:
            return str(response.json()["access_token"])
        except (ValueError, LookupError, TypeError):
            status = response.status_code
            message = f"{self._url} refused the login of {self._username} with status {status}"
            raise RestError(status if status >= 500 else 401, message) from None


async def _is_about_the_token(response: httpx.Response) -> bool:
    """Airflow answers 401 to one that has expired, and 403 to one that was signed with an earlier key."""
    return response.status_code == 401 or (response.status_code == 403 and b"Invalid JWT" in await response.aread())
