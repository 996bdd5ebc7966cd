"""
Three stages over 5,000 keyed orders, and a table of every order that failed in any of them.

Some orders name a warehouse that is closed, as the variable ``closed_warehouses`` says. Once it has opened:

    taskiter rerun dead_letters RUN reserve --failed
"""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

from airflow.sdk import DAG, Variable, task
from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import ItemPolicy, records

DATABASE = Path(os.environ.get("AIRFLOW_HOME", "."), "dead_letters.db")


@task
def orders():
    return [
        {"id": f"order-{number}", "cents": "n/a" if number % 1000 == 7 else str(number), "warehouse": number % 500}
        for number in range(5000)
    ]


@task(item_policy=ItemPolicy(key="{order[id]}", tolerated_failures="1%"))
def parse(order):
    if order["cents"] == "0":
        raise AirflowSkipException("There is nothing to pay")
    return {**order, "cents": int(order["cents"])}


# The next two stages inherit each order's key. A skipped order would skip them under the usual trigger rule.
@task(trigger_rule="none_failed", item_policy=ItemPolicy(tolerated_failures="1%"))
def reserve(order):
    if order["warehouse"] == 499:
        raise AirflowSkipException("It is a download")
    if order["warehouse"] in Variable.get("closed_warehouses", default=[13], deserialize_json=True):
        raise ConnectionError(f"warehouse {order['warehouse']} is closed")
    return order


@task(trigger_rule="none_failed")
def charge(order):
    if order["cents"] < 5:
        raise AirflowSkipException("The fee would be more")
    if order["cents"] > int(Variable.get("most_cents", default=4995)):
        raise PermissionError("it is above the limit")
    return order["cents"]


@task(trigger_rule="all_done")
def dead_letters(failures, run_id=None):
    with closing(sqlite3.connect(DATABASE)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS dead_letters (run, stage, key, input, error)")
        database.execute("DELETE FROM dead_letters WHERE run = ?", [run_id])
        for stage, failed in failures.items():
            rows = ((run_id, stage, each.key, json.dumps(each.input), each.error) for each in failed)
            database.executemany("INSERT INTO dead_letters VALUES (?, ?, ?, ?, ?)", rows)


@task(trigger_rule="none_failed")
def total(charged):
    return {"orders": len(charged), "cents": sum(charged)}


with DAG("dead_letters"):
    parsed = parse.iterate(order=orders())
    reserved = reserve.iterate(order=parsed)
    charged = charge.iterate(order=reserved)
    total(charged)
    stages = {"parse": parsed, "reserve": reserved, "charge": charged}
    dead_letters({name: records(output, state="failed") for name, output in stages.items()})
