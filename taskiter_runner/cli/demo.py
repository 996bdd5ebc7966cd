"""``taskiter demo``: the same records fetched with ``.expand()`` and with ``.iterate()``, on a temporary Airflow."""

from __future__ import annotations

import argparse
import math
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING

from taskiter_runner.report import text
from taskiter_runner.report.overview import fetch
from taskiter_runner.report.rest import Task

if TYPE_CHECKING:
    from taskiter_conformance.stack import Run, Stack

EXPANDED_ITEMS = 48
MOST_ITEMS = 1_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--items", type=_items, default=10_000, metavar="N", help="records to fetch (default: 10000)")
    parser.add_argument("--keep", action="store_true", help="leave Airflow's UI up afterwards, until Ctrl-C")


def run(arguments: argparse.Namespace) -> int:
    try:
        airflow, _ = version("apache-airflow-core"), version("aiohttp")
    except PackageNotFoundError as error:
        print(f"taskiter demo: {error.name} is missing; install this package's [conformance] extra", file=sys.stderr)
        return 2
    from taskiter_conformance import demo
    from taskiter_conformance.stack import Stack, StackError

    _say(f"Starting Airflow {airflow} in a temporary folder, and a customer API that answers in 50 ms.")
    try:
        with Stack(tuned=False) as stack:
            stack.set_variable("customer_api", stack.serve("service", sys.executable, "-P", demo.SERVICE))
            os.environ["no_proxy"] = stack.env["no_proxy"]
            stack.publish({demo.DAG_FILE.name: demo.DAG_FILE.read_text()})
            if arguments.keep:
                _say(f"The UI is at {stack.url}; {_login(stack)}.")
            task = _compare(stack, arguments.items)
            if arguments.keep:
                _keep(stack, task)
    except (StackError, TimeoutError) as error:
        print(f"\ntaskiter demo: {error}", file=sys.stderr)
        return 1
    return 0


def _compare(stack: Stack, items: int) -> Task:
    few = min(EXPANDED_ITEMS, max(1, items // 50))
    _say(f"\nfetch.expand(customer_id=...) over {text.plural(few, 'customer')}: one task instance each")
    expanded = stack.trigger("expanded", {"customers": few})
    _follow(expanded, lambda: f"{_fetched(expanded)}/{few} done")
    slow = _rate(expanded, few)

    _say(f"\nfetch.iterate(customer_id=...) over {text.plural(items, 'customer')}: one task instance, 64 at a time")
    iterated = stack.trigger("iterated", {"customers": items})
    task, token = Task("iterated", iterated.run_id, "fetch", -1), stack.login("admin")

    def progress() -> str:
        report = fetch(stack.url, token, task).report
        return text.progress_bar(report) if report else "waiting for the task to start"

    _follow(iterated, progress)
    if report := fetch(stack.url, token, task).report:
        for failure in report.failures[:5]:
            _say(f"  failed, and tolerated: {text.item_name('fetch', failure)}: {failure.message}")
    fast = _rate(iterated, items)

    _say(f"\n.expand()  {slow:9,.1f} items/s\n.iterate() {fast:9,.1f} items/s, {fast / slow:,.0f} times as many")
    return task


def _follow(run: Run, progress: Callable[[], str]) -> None:
    """Show the progress until the run ends: on one line in a terminal, else on a line for each change."""
    shown, ended = "", False
    while not ended:
        with suppress(TimeoutError):
            ended = run.stack.wait_until(lambda: run.state in ("success", "failed"), timeout=1)
        line = f"  {progress()}"
        if sys.stdout.isatty():
            _say(f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K", end="\n" if ended else "")
        elif line != shown:
            _say(shown := line)


def _fetched(run: Run) -> int:
    """Count in the database, since asking the API server would slow ``.expand()`` down."""
    done = "SELECT count(*) FROM task_instance WHERE run_id = :run AND task_id = 'fetch' AND state = 'success'"
    return int(run.stack.sql(done, run=run.run_id)[0][0])


def _rate(run: Run, items: int) -> float:
    from taskiter_conformance.stack import StackError

    if run.state != "success":
        raise StackError(run.explain())
    seconds = run.seconds("fetch")
    _say(f"  {text.plural(run.xcom('check'), 'record')} in {seconds:.1f} s, each checked by the next task")
    return items / seconds


def _keep(stack: Stack, task: Task) -> None:
    _say(f"\nThe task's tab: {task.tab_address(stack.url)}\nTo see it, {_login(stack)}. Ctrl-C ends the demo.")
    with suppress(KeyboardInterrupt):
        stack.wait_until(lambda: False, timeout=math.inf)


def _login(stack: Stack) -> str:
    return f"log in as admin with the password {stack.passwords['admin']}"


def _items(given: str) -> int:
    digits = given.replace(",", "").replace("_", "")
    if not digits.isdecimal() or not 1 <= int(digits) <= MOST_ITEMS:
        raise argparse.ArgumentTypeError(f"{given!r} is not a whole number from 1 to {MOST_ITEMS:,}")
    return int(digits)


def _say(line: str, end: str = "\n") -> None:
    print(line, end=end, flush=True)
