"""Each Dag here runs through .expand() and through .iterate(); see dags/both_ways.py."""

import json
import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

TABLE = Path(__file__).parents[2] / "docs" / "differences.md"
PARTS = ("states", "results", "notes", "events", "state")


@dataclass
class Seen:
    state: str
    states: dict
    results: dict
    notes: list
    events: list
    run: object


def seen_in(run):
    by_task = {}
    for instance in run.instances.values():
        by_task.setdefault(instance["task_id"], set()).add(instance["state"])
    notes = run.stack.home / f"notes-{run.run_id}"
    events = run.stack.api("GET", "/assets/events", params={"source_run_id": run.run_id})["asset_events"]
    return Seen(
        run.state,
        {task: _as_one(states) for task, states in by_task.items()},
        run.xcom("results") if "results" in by_task else {},
        sorted(map(json.loads, notes.read_text().splitlines()), key=repr) if notes.exists() else [],
        sorted(((each["name"], each["extra"], each["partition_key"]) for each in events), key=repr),
        run,
    )


def _as_one(states):
    """A mapped task has failed if any instance has, and is skipped if all are."""
    return next((state for state in ("failed", "upstream_failed", "success") if state in states), None) or min(states)


@pytest.fixture
def same(differing):
    """``same(name)`` asserts that the two runs of a Dag agree, and returns what was seen."""
    return lambda name: differing(name)[1]


@pytest.fixture
def differing(runs):
    """``differing(name, results="Topic")`` returns both, and asserts that only these parts differ, as documented."""

    def compare(name, **topics):
        expanding, iterating = runs(f"{name}_expand"), runs(f"{name}_iterate")  # A failure prints these.
        expanded, iterated = seen_in(expanding), seen_in(iterating)
        for part in PARTS:
            if part in topics:
                assert f"\n| {topics[part]} |" in TABLE.read_text()
                assert getattr(iterated, part) != getattr(expanded, part)
            else:
                assert getattr(iterated, part) == getattr(expanded, part)
        return expanded, iterated

    return compare


@pytest.fixture(scope="session")
def users(stack):
    """The connections ``users_db``, with a table of 1,000 users, and ``users_api``."""
    with closing(sqlite3.connect(stack.home / "users.db")) as database, database:
        database.execute("CREATE TABLE users (id, name)")
        database.executemany("INSERT INTO users VALUES (?, ?)", [(n, f"user {n}") for n in range(1, 1001)])
    stack.set_connection("users_db", "sqlite", host=str(stack.home / "users.db"))
    url = stack.serve("users", sys.executable, Path(__file__).with_name("service.py"))
    stack.set_connection("users_api", "http", host=url)
