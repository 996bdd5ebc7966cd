"""
Loads a CSV file of any size into PostgreSQL, 500 rows at a time, and sets aside the rows that the database refuses.

It uses the Postgres connection ``dwh``. The file has the columns ``id``, ``name`` and ``cents``.

- With ``batch_size``, ``row`` is a list of up to 500 rows. The key still names one row.
- One bad row makes the database refuse its whole batch. ``split_failed_batches`` halves that batch until the bad row
  stands alone, so only that row fails.
- The statement is an upsert, because a batch may run twice after a crash.
- ``reuse_hooks=True`` keeps one connection for each thread, so the load uses four. The hook commits each batch.
- ``do_xcom_push=False`` stores no None for each row. The result is then empty, so count its records.
- If you need no record of each row, let the source yield whole chunks. That is several times faster with COPY.
"""

import csv
import json
from collections.abc import Iterator, Sequence

from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.providers.postgres.hooks.postgres import PostgresHook
from airflow.sdk import dag, task

from taskiter_runner import ItemPolicy, ItemRecord, iterate, records, source

COLUMNS = ["id", "name", "cents"]
TABLES = """
    CREATE TABLE IF NOT EXISTS products (id int PRIMARY KEY, name text, cents int CHECK (cents >= 0));
    CREATE TABLE IF NOT EXISTS refused_products (id text PRIMARY KEY, input jsonb, error text);
"""


@source
def rows_of(path: str) -> Iterator[dict[str, str]]:
    with open(path, encoding="utf-8-sig", newline="") as file:
        yield from csv.DictReader(file)


policy = ItemPolicy(
    key="{row[id]}", batch_size=500, split_failed_batches=True, tolerated_failures="1%", reuse_hooks=True
)


@task(task_concurrency=4, retries=2, do_xcom_push=False, item_policy=policy)
def load(row: list[dict[str, str]]) -> None:
    values = [tuple(each[column] for column in COLUMNS) for each in row]
    PostgresHook("dwh").upsert_rows("products", values, COLUMNS, conflict_fields=["id"])


@task(trigger_rule="all_done")
def set_aside(refused: Sequence[ItemRecord[None]]) -> None:
    values = ((each.key, json.dumps(each.input), each.error) for each in refused)
    PostgresHook("dwh").upsert_rows("refused_products", values, ["id", "input", "error"], conflict_fields=["id"])


@dag(schedule=None)
def batched_load(path: str = "/data/products.csv") -> None:
    tables = SQLExecuteQueryOperator(task_id="tables", conn_id="dwh", sql=TABLES)
    loaded = iterate(load, row=rows_of(path))
    analyze = SQLExecuteQueryOperator(task_id="analyze", conn_id="dwh", sql="ANALYZE products")
    tables >> loaded >> analyze
    set_aside(records(loaded, "failed"))


batched_load()
