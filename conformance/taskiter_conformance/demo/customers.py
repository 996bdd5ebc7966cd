"""The same work twice: with ``.expand()``, and with ``.iterate()``."""

# mypy: ignore-errors
import functools

import aiohttp
from airflow.sdk import Variable, dag, task

from taskiter_runner import ItemPolicy

PARAMS = {"customers": 50}


@functools.cache
def api():
    return aiohttp.ClientSession(Variable.get("customer_api"), raise_for_status=True)


@task
def customer_ids(params=None):
    return list(range(params["customers"]))


@task
async def fetch(customer_id):
    async with api().get(f"/customers/{customer_id}") as response:
        return await response.json()


@task
def check(records, params=None):
    """Fail unless each customer was either fetched, in order, or reported as failed."""
    failed = {failure.index for failure in getattr(records, "failures", ())}
    expected = (number for number in range(params["customers"]) if number not in failed)
    for number, record in zip(expected, records, strict=True):
        if record != {"id": number, "name": f"Customer {number}", "orders": number % 7}:
            raise ValueError(f"the record of customer {number} is {record}")
    return len(records)


@dag(params=PARAMS)
def expanded():
    check(fetch.expand(customer_id=customer_ids()))


@dag(params=PARAMS)
def iterated():
    policy = ItemPolicy(tolerated_failures="1%", label="customer {customer_id}")
    check(fetch.override(task_concurrency=64, item_policy=policy).iterate(customer_id=customer_ids()))


expanded()
iterated()
