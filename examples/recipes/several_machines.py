"""
Divides the customers of an API between several task instances, which together keep to one rate limit.

It uses the HTTP connection ``crm``.

- Spreading needs to know how many items there are, so ``customer_ids`` is a task here and not a source.
- The rate limit is for all shares together. ``task_concurrency`` and the resource are for each share.
- ``total`` reads one sequence, as it would without spreading.
"""

from collections.abc import Iterator

import requests
from airflow.providers.http.hooks.http import HttpHook
from airflow.sdk import dag, task

from taskiter_runner import ItemPolicy, XComIterable, resource, spread


@task
def customer_ids() -> list[int]:
    hook, cursor, ids = HttpHook("GET", "crm"), "", list[int]()
    while cursor is not None:
        page = hook.run("customers", data={"cursor": cursor}).json()
        ids += [customer["id"] for customer in page["customers"]]
        cursor = page["next"]
    return ids


@resource(per="thread")
def crm() -> Iterator[tuple[requests.Session, str]]:
    hook = HttpHook("GET", "crm")
    with hook.get_conn() as session:
        yield session, hook.base_url


@task(task_concurrency=16, retries=2, item_policy=ItemPolicy(key="{customer_id}", rate_limit="200/s", timeout=30))
def count_orders(customer_id: int, api: tuple[requests.Session, str]) -> int:
    session, url = api
    response = session.get(f"{url}/customers/{customer_id}")
    response.raise_for_status()
    return int(response.json()["orders"])


@task
def total(orders: XComIterable[int]) -> int:
    return sum(orders)


@dag(schedule=None)
def several_machines(machines: int = 4) -> None:
    total(spread(count_orders.partial(api=crm()), across=machines).iterate(customer_id=customer_ids()))


several_machines()
