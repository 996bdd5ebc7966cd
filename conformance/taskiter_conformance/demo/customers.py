"""
A whole job: list an API in pages, fetch each customer, load the rows in batches, and keep the failures.

For comparison, ``expanded`` does the fetching alone with ``.expand()``.
"""

# mypy: ignore-errors
import json
import sqlite3
from contextlib import closing

import aiohttp
import httpx
from airflow.sdk import DAG, task

from taskiter_runner import ItemPolicy, records, resource, source

CRM, DATABASE = "{{ dag_run.conf['crm'] }}/", "{{ dag_run.conf['database'] }}"


@source
def customers(url):
    with httpx.Client(base_url=url) as crm:
        cursor = ""
        while cursor is not None:
            page = crm.get("customers", params={"cursor": cursor}).raise_for_status().json()
            yield from page["customers"]
            cursor = page["next"]


@resource
async def api(url):
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        yield session


@resource(per="thread")
def warehouse(path):
    with closing(sqlite3.connect(path, timeout=60)) as connection:
        yield connection


@task(task_concurrency=64, item_policy=ItemPolicy(key="{customer[id]}", adaptive=True, tolerated_failures="1%"))
async def enrich(customer, session):
    async with session.get(f"customers/{customer['id']}") as response:
        return await response.json()


@task(item_policy=ItemPolicy(batch_size=500))
def load(row, db):
    with db:
        db.executemany("INSERT OR REPLACE INTO customers VALUES (:id, :name, :orders)", row)


@task
def dead_letters(failures, path):
    with warehouse(path) as db, db:
        db.execute("DELETE FROM dead_letters")
        rows = ((each.key, json.dumps(each.input), each.error) for each in failures)
        db.executemany("INSERT INTO dead_letters VALUES (?, ?, ?)", rows)


with DAG("iterated"):
    rows = enrich.partial(session=api(CRM)).iterate(customer=customers(CRM))
    load.partial(db=warehouse(DATABASE)).iterate(row=rows)
    dead_letters(records(rows, state="failed"), DATABASE)


@task
def listed(url):
    return list(customers(url))


@task(task_id="enrich")
async def enrich_one(customer, dag_run=None):
    async with api(f"{dag_run.conf['crm']}/") as session:  # Each is a process of its own, and can share nothing.
        return await enrich.function(customer, session)


with DAG("expanded"):
    enrich_one.expand(customer=listed(CRM))
