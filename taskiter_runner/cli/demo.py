"""``taskiter demo``: a whole job on a temporary Airflow, from an API's listing to a table, beside ``.expand()``."""

from __future__ import annotations

import argparse
import math
import os
import shutil
import sqlite3
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING

from taskiter_runner.report import text
from taskiter_runner.report.overview import fetch
from taskiter_runner.report.rest import Task

if TYPE_CHECKING:
    from taskiter_conformance.crm import Crm
    from taskiter_conformance.stack import Run, Stack

EXPANDED_ITEMS = 48
MOST_ITEMS = 1_000_000
_API = {"latency": 0.05, "cap": 50}
_TABLES = "CREATE TABLE customers (id INTEGER PRIMARY KEY, name, orders); CREATE TABLE dead_letters (key, input, error)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--items", type=_items, default=10_000, metavar="N", help="customers to load (default: 10000)")
    parser.add_argument("--keep", action="store_true", help="leave Airflow's UI up afterwards, until Ctrl-C")


def run(arguments: argparse.Namespace) -> int:
    try:
        airflow, _ = version("apache-airflow-core"), version("aiohttp")
    except PackageNotFoundError as error:
        print(f"taskiter demo: {error.name} is missing; install this package's [conformance] extra", file=sys.stderr)
        return 2
    from taskiter_conformance import demo
    from taskiter_conformance.crm import Crm
    from taskiter_conformance.stack import Stack, StackError

    _say(f"Starting Airflow {airflow} in a temporary folder, and a customer API that takes 50 calls of 50 ms at once.")
    try:
        with Stack(tuned=False) as stack:
            crm = Crm(stack)
            os.environ["no_proxy"] = stack.env["no_proxy"]
            stack.publish({demo.DAG_FILE.name: demo.DAG_FILE.read_text()})
            if arguments.keep:
                _say(f"The UI is at {stack.url}; {_login(stack)}.")
            slow = _run_expanded(stack, crm, min(EXPANDED_ITEMS, max(1, arguments.items // 50)))
            task, fast = _run_iterated(stack, crm, arguments.items)
            _say(
                f"\n.expand()  {slow:9,.1f} items/s\n.iterate() {fast:9,.1f} items/s, {fast / slow:,.0f} times as many"
            )
            _say(f"The Dag is in {demo.DAG_FILE}")
            if arguments.keep:
                _keep(stack, task)
    except (StackError, TimeoutError) as error:
        print(f"\ntaskiter demo: {error}", file=sys.stderr)
        return 1
    return 0


def _run_expanded(stack: Stack, crm: Crm, items: int) -> float:
    """Return the items per second."""
    _say(f"\nenrich.expand(customer=...) over {text.plural(items, 'customer')}: one task instance each")
    run = stack.trigger("expanded", {"crm": crm.account(customers=items, **_API).url})
    _follow(run, lambda: f"{_fetched(run)}/{items} done")
    return _rate(run, items)


def _run_iterated(stack: Stack, crm: Crm, items: int) -> tuple[Task, float]:
    """Return the task that calls the API, and its items per second."""
    from taskiter_conformance.stack import StackError

    _say(f"\nenrich.iterate(customer=...) over {text.plural(items, 'customer')}: one task instance, as the pages come")
    account = crm.account(customers=items, lost_every=min(items, 2500) if items >= 100 else None, **_API)
    with closing(sqlite3.connect(path := stack.home / "warehouse.db")) as database:
        database.executescript(_TABLES)
        run = stack.trigger("iterated", {"crm": account.url, "database": str(path)})
        task, token = Task("iterated", run.run_id, "enrich", -1), stack.login("admin")

        def progress() -> str:
            report = fetch(stack.url, token, task).report
            return text.progress_bar(report) if report else "waiting for the task to start"

        _follow(run, progress)
        rate, usage = _rate(run, items), account.usage()
        _say(
            f"  {text.plural(usage['pages'], 'page')}, {text.plural(usage['connections'], 'connection')}, and "
            f"{text.plural(usage['refused'], 'call')} refused and made again while it found the API's limit"
        )
        sound = "SELECT count(*) FROM customers WHERE name = 'Customer ' || id AND orders = id % 7"
        (loaded,), letters = (
            database.execute(sound).fetchone(),
            database.execute("SELECT * FROM dead_letters").fetchall(),
        )
    _say(f"\nload.iterate(row=...) in batches of 500\n  {text.plural(loaded, 'row')} in the table customers")
    _say(f"\ndead_letters(records(...))\n  {text.plural(len(letters), 'row')} in the table dead_letters")
    for key, arguments, error in letters[:5]:
        _say(f"  key {key}, input {arguments}: {error.partition(', url=')[0]}")
    if loaded + len(letters) != items:
        raise StackError(f"the two tables do not account for all {items:,} customers")
    return task, rate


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
    done = "SELECT count(*) FROM task_instance WHERE run_id = :run AND task_id = 'enrich' AND state = 'success'"
    return int(run.stack.sql(done, run=run.run_id)[0][0])


def _rate(run: Run, items: int) -> float:
    from taskiter_conformance.stack import StackError

    if run.state != "success":
        raise StackError(run.explain())
    seconds = run.seconds("enrich")
    _say(f"  {text.plural(items, 'customer')} in {seconds:.1f} s")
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
