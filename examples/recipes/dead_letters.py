"""
Takes 5,000 orders through three stages, and writes each order that failed in any of them to a table.

Some orders name a warehouse that is closed, as the variable ``closed_warehouses`` says. Once it has opened:

    taskiter rerun dead_letters RUN reserve --failed
"""

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from airflow.sdk import Variable, dag, task
from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import ItemPolicy, ItemRecord, XComIterable, iterate, records, source

DATABASE = Path(os.environ.get("AIRFLOW_HOME", "."), "dead_letters.db")

Order = dict[str, Any]


@source
def orders() -> Iterator[Order]:
    if Variable.get("shop_is_down", default=False, deserialize_json=True):
        raise ConnectionError("the shop does not answer")
    for number in range(5000):
        cents = "n/a" if number % 1000 == 7 else str(number)
        yield {"id": f"order-{number}", "cents": cents, "warehouse": number % 500}


@task(multiple_outputs=False, item_policy=ItemPolicy(key="{order[id]}", tolerated_failures="1%"))
def parse(order: Order) -> Order:
    if order["cents"] == "0":
        raise AirflowSkipException("There is nothing to pay")
    return {**order, "cents": int(order["cents"])}


# The next two stages inherit each order's key. A skipped order would skip them under the usual trigger rule.
@task(multiple_outputs=False, trigger_rule="none_failed", item_policy=ItemPolicy(tolerated_failures="1%"))
def reserve(order: Order) -> Order:
    if order["warehouse"] == 499:
        raise AirflowSkipException("It is a download")
    if order["warehouse"] in Variable.get("closed_warehouses", default=[13], deserialize_json=True):
        raise ConnectionError(f"warehouse {order['warehouse']} is closed")
    return order


@task(trigger_rule="none_failed")
def charge(order: Order) -> int:
    if order["cents"] < 5:
        raise AirflowSkipException("The fee would be more")
    if order["cents"] > int(Variable.get("most_cents", default=4995)):
        raise PermissionError("it is above the limit")
    return int(order["cents"])


# It runs however the stages have ended.
@task(trigger_rule="all_done")
def write_letters(failures: Mapping[str, Sequence[ItemRecord[Any]]], run: str) -> None:
    with closing(sqlite3.connect(DATABASE)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS dead_letters (run, stage, key, input, error)")
        database.execute("DELETE FROM dead_letters WHERE run = ?", [run])
        for stage, failed in failures.items():
            rows = ((run, stage, each.key, json.dumps(each.input), each.error) for each in failed)
            database.executemany("INSERT INTO dead_letters VALUES (?, ?, ?, ?, ?)", rows)


# Airflow judges a run by its last tasks. Were write_letters the only one, a run whose source has failed would be green,
# with no dead letter at all.
@task(multiple_outputs=False, trigger_rule="none_failed")
def total(charged: XComIterable[int]) -> dict[str, int]:
    return {"orders": len(charged), "cents": sum(charged)}


@dag(schedule=None)
def dead_letters() -> None:
    parsed = iterate(parse, order=orders())
    reserved = iterate(reserve, order=parsed)
    charged = iterate(charge, order=reserved)
    total(charged)
    stages = {"parse": parsed, "reserve": reserved, "charge": charged}
    write_letters({name: records(output, "failed") for name, output in stages.items()}, run="{{ run_id }}")


dead_letters()
