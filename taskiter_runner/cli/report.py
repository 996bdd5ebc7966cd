"""``taskiter report``: an iterated task's progress and failures, through Airflow's REST API."""

from __future__ import annotations

import argparse
import os
import sys
from time import sleep

import httpx
import msgspec

from taskiter_runner.cli import server
from taskiter_runner.report import text
from taskiter_runner.report.overview import Overview, fetch
from taskiter_runner.report.rest import RestError, Task

WATCH_SECONDS = 2
WATCH_FAILURES = 15
"""How many requests in a row may go unanswered while watching, for instance during a restart of the API server."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"To log in, {server.LOGIN}. Exits with 1 if the task failed, and with 2 if there is no report to show."
    )
    server.add_task_arguments(parser)
    server.add_try_argument(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with every failed index")
    parser.add_argument("--watch", action="store_true", help="show progress on stderr until the task ends")


def run(arguments: argparse.Namespace) -> int:
    def show(url: str, login: server.Login, task: Task) -> int:
        overview = fetch(url, login, task, arguments.try_number)
        if arguments.watch and not overview.is_earlier_try:
            overview = _watch(url, login, task, overview)
        print(_as_json(overview) if arguments.json else _as_text(overview))
        return 2 if overview.report is None else int(_has_failed(overview))

    return server.run_logged_in("report", arguments, show)


def _has_failed(overview: Overview) -> bool:
    return overview.status in ("failed", "stopped") if overview.is_earlier_try else overview.task_state == "failed"


def _watch(url: str, login: server.Login, task: Task, overview: Overview) -> Overview:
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
            overview, failures = fetch(url, login, task), 0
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
        lines += [
            text.progress_bar(overview.report),
            *text.summary(msgspec.structs.replace(overview.report, shares=[])),
        ]
    lines += ["Shares:"] if overview.shares else []
    for share in overview.shares:
        figures = "" if share.items is None else f", {share.done:,}/{share.items:,} done, {share.failed:,} failed"
        figures += "" if share.seconds is None else f", {text.duration(share.seconds)}"
        lines.append(f"  {share.map_index}: {share.task_state or 'not started'}{figures}")
    return "\n".join([*lines, *overview.notes, *filter(None, [overview.on_clear])])
