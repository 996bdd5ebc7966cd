"""
A whole job: list an API's customers page by page, fetch each over one session, load the rows in batches, and keep the
failures with their inputs.

It uses the HTTP connection ``crm``, and the PostgreSQL connection ``dwh`` with two tables:

    CREATE TABLE customers (id int PRIMARY KEY, name text, orders int);
    CREATE TABLE dead_letters (run text, key text, input json, error text);
"""

import json
from contextlib import closing

import aiohttp
from airflow.providers.http.hooks.http import HttpHook
from airflow.providers.postgres.hooks.postgres import PostgresHook
from airflow.sdk import DAG, Connection, task

from taskiter_runner import ItemPolicy, records, resource, source

UPSERT = """
INSERT INTO customers VALUES (%(id)s, %(name)s, %(orders)s)
ON CONFLICT (id) DO UPDATE SET name = excluded.name, orders = excluded.orders
"""


@source
def customers(since):
    crm, cursor = HttpHook("GET", "crm"), ""
    while cursor is not None:
        page = crm.run("customers", {"since": since, "cursor": cursor}).json()
        yield from page["customers"]
        cursor = page["next"]


@resource
async def api():
    crm = await Connection.async_get("crm")
    async with aiohttp.ClientSession(f"{crm.host}/", raise_for_status=True) as session:
        yield session


@resource(per="thread")
def warehouse():
    with closing(PostgresHook("dwh").get_conn()) as connection:
        yield connection


@task(task_concurrency=64, item_policy=ItemPolicy(key="{customer[id]}", adaptive=True, tolerated_failures="1%"))
async def enrich(customer, session):
    async with session.get(f"customers/{customer['id']}") as response:
        return await response.json()


@task(item_policy=ItemPolicy(batch_size=500))
def load(row, db):
    try:
        db.cursor().executemany(UPSERT, row)  # row is a list of up to 500.
        db.commit()
    finally:
        db.rollback()  # The thread's next batch gets this connection, also after an error.


@task
def dead_letters(failures, run_id=None):
    dwh = PostgresHook("dwh")
    dwh.run("DELETE FROM dead_letters WHERE run = %s", parameters=[run_id])
    dwh.insert_rows("dead_letters", [(run_id, each.key, json.dumps(each.input), each.error) for each in failures])


with DAG("customers_to_a_warehouse"):
    rows = enrich.partial(session=api()).iterate(customer=customers(since="{{ ds }}"))
    load.partial(db=warehouse()).iterate(row=rows)
    dead_letters(records(rows, state="failed"))
