"""``taskiter demo``: a nightly job on a temporary Airflow, twice, and the second time only for what has changed."""

from __future__ import annotations

import argparse
import json
import math
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING

from taskiter_runner.report import text
from taskiter_runner.report.overview import fetch
from taskiter_runner.report.rest import Task

if TYPE_CHECKING:
    from taskiter_conformance.crm import Account
    from taskiter_conformance.demo.bucket import Bucket
    from taskiter_conformance.stack import Run, Stack

EXPANDED_ITEMS = 24
MOST_ITEMS = 1_000_000
_BUDGET, _BUDGET_SECONDS = 50_000, 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--items", type=_items, default=2000, metavar="N", help="documents to index (default: 2000)")
    parser.add_argument("--keep", action="store_true", help="leave Airflow's UI up afterwards, until Ctrl-C")


def run(arguments: argparse.Namespace) -> int:
    try:
        airflow, _ = version("apache-airflow-core"), version("aiohttp")
    except PackageNotFoundError as error:
        print(f"taskiter demo: {error.name} is missing; install this package's [conformance] extra", file=sys.stderr)
        return 2
    from taskiter_conformance import demo
    from taskiter_conformance.crm import Crm
    from taskiter_conformance.demo.bucket import TENANTS, Bucket
    from taskiter_conformance.stack import Stack, StackError

    budget = f"{_BUDGET:,} tokens per {_BUDGET_SECONDS} s"
    _say(f"Starting Airflow {airflow} in a temporary folder, and a model's API that allows each tenant {budget}.")
    try:
        with Stack(tuned=False) as stack:
            crm, bucket, index = Crm(stack), Bucket(stack.home / "bucket", arguments.items), stack.home / "index"
            tenants = [
                crm.account(name, latency=0.05, budget=_BUDGET, budget_seconds=_BUDGET_SECONDS) for name in TENANTS
            ]
            index.mkdir()
            for name, value in {"model_api": crm.url, "search_index": str(index), "token_budget": budget}.items():
                stack.set_variable(name, value)
            os.environ["no_proxy"] = stack.env["no_proxy"]
            stack.publish({demo.DAG_FILE.name: demo.DAG_FILE.read_text()})
            if arguments.keep:
                _say(f"The UI is at {stack.url}; {_login(stack)}.")
            slow = _run_expanded(stack, bucket, min(EXPANDED_ITEMS, max(1, arguments.items // 50)))
            _say(f"\nThe first night: index.iterate(doc=...) over {text.plural(arguments.items, 'document')}")
            fast = arguments.items / _run_night(stack, bucket, tenants, index)[1]
            edited, removed = bucket.change()
            _say(f"\nThe second night: {text.plural(edited, 'document')} edited and {removed:,} removed")
            task, _ = _run_night(stack, bucket, tenants, index)
            _say(f"\n.expand()  {slow:9,.1f} items/s, only to download")
            _say(f".iterate() {fast:9,.1f} items/s, through all steps")
            _say(f"The Dag is in {demo.DAG_FILE}")
            if arguments.keep:
                _keep(stack, task)
    except (StackError, TimeoutError) as error:
        print(f"\ntaskiter demo: {error}", file=sys.stderr)
        return 1
    return 0


def _run_expanded(stack: Stack, bucket: Bucket, items: int) -> float:
    """Return the items per second."""
    _say(f"\nFor comparison, download.expand(doc=...) over {text.plural(items, 'document')}: one task instance each")
    run = stack.trigger("expanded", {"bucket": str(bucket.folder), "count": items})
    _follow(run, lambda: f"{_downloaded(run)}/{items} done")
    return items / _seconds(run, "download")


def _run_night(stack: Stack, bucket: Bucket, tenants: list[Account], index: Path) -> tuple[Task, float]:
    """Return the task that indexes, and its seconds."""
    from taskiter_conformance.stack import StackError

    before = [each.usage() for each in tenants]
    run = stack.trigger("nightly", {"bucket": str(bucket.folder)})
    task, token = Task("nightly", run.run_id, "index", -1), stack.login("admin")

    def progress() -> str:
        if (report := fetch(stack.url, token, task).report) is None:
            return "waiting for the task to start"
        return "; ".join([text.progress_bar(report).partition(";")[0], *map(text.waiting_for, report.waits[:1])])

    _follow(run, progress)
    seconds, after = _seconds(run, "index"), [each.usage() for each in tenants]
    calls, tokens, refused = (
        sum(now[what] - then[what] for now, then in zip(after, before, strict=True))
        for what in ("served", "tokens", "refused")
    )
    _say(f"  The API got {text.plural(calls, 'call')} with {text.plural(tokens, 'token')}, and refused {refused:,}")
    entries = {file.stem: json.loads(file.read_text()) for file in index.iterdir()}
    _say(f"  The search index has {text.plural(len(entries), 'document')}")
    for letter in run.xcom("dead_letters"):
        _say(f"  Dead letter: {letter}")
    if entries != bucket.expected_index():
        raise StackError("the search index does not match the bucket")
    return task, seconds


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


def _downloaded(run: Run) -> int:
    """Count in the database, since asking the API server would slow ``.expand()`` down."""
    done = "SELECT count(*) FROM task_instance WHERE run_id = :run AND task_id = 'download' AND state = 'success'"
    return int(run.stack.sql(done, run=run.run_id)[0][0])


def _seconds(run: Run, task: str) -> float:
    from taskiter_conformance.stack import StackError

    if run.state != "success":
        raise StackError(run.explain())
    _say(f"  It took {(seconds := run.seconds(task)):.1f} s")
    return seconds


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
