"""Stored samples hold these tasks' fingerprints, so their items and arguments must stay as they are."""

import datetime
import os

from airflow.sdk import DAG, task, task_group
from airflow.sdk.exceptions import AirflowSkipException

import taskiter_runner
from taskiter_runner import ItemPolicy

WHEN = os.environ.get("WHEN", "now")
ROWS = [{"id": number, "day": datetime.date(2026, 1, number + 1), "tags": ("a", "é")} for number in range(6)]


def work(row, padding, ti=None):
    if row["id"] == 4 and WHEN == "then":
        raise ValueError("4 is bad")
    if row["id"] == 1:
        raise AirflowSkipException
    ti.xcom_push("day", row["day"])
    return row["id"], WHEN, "." * padding


def iterated(name, padding=0, across=None, **policy):
    target = task(work, task_id=name, task_concurrency=1, item_policy=ItemPolicy(label="row {row[id]}", **policy))
    target = target.partial(padding=padding)
    result = (target.spread(across=across) if across else target).iterate(row=ROWS)
    read.override(task_id=f"read_{name}")(result, name)


@task(trigger_rule="none_failed")
def read(result, name, ti=None):
    assert list(ti.xcom_pull(name, key="day")) == [ROWS[value[0]]["day"] for value in result]
    assert all(type(value) is tuple for value in result)
    return {
        "values": [[index, *value[:2], len(value[2])] for index, value in result.items()],
        "failures": [[each.index, each.label, each.error] for each in result.failures],
        "records": [[each.key, each.state, each.input and each.input["row"] == ROWS[4]] for each in result.records()],
    }


with DAG("stored", tags=["steered"]):
    iterated("finished", padding=2100, tolerated_failures=1)
    iterated("half_done")
    iterated("spread", across=2)
    if hasattr(taskiter_runner, "records"):
        iterated("to_rerun", padding=2100, tolerated_failures=1, key="row-{row[id]}")

if hasattr(taskiter_runner, "Limit"):

    @task_group(task_concurrency=1)
    def piped(row):
        first = task(lambda row: [row["id"], WHEN], task_id="first")(row)
        return task(lambda first: [*first, WHEN, 1 / (first[0] != 4 or WHEN == "now")], task_id="second")(first)

    with DAG("stored_group", tags=["steered"]):
        task(lambda result: [each[:3] for each in result], task_id="read")(piped.iterate(row=ROWS))

    with DAG("stored_nightly", tags=["steered"]):
        policy = ItemPolicy(key="{row[id]}", incremental=True)
        sync = task(lambda row: [row["id"], os.getenv("WHEN", "now")], task_id="sync", item_policy=policy)
        out = sync.iterate(row=ROWS[:4] if WHEN == "then" else ROWS[1:])
        task(lambda result: list(result), task_id="read")(out)
        removed = taskiter_runner.records(out, state="removed")
        task(lambda records: [[each.key, each.value] for each in records], task_id="removed")(removed)
