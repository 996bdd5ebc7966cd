"""
A Dag that calls an API from an async function, at a limited rate, and goes on although a few calls fail.

It uses the HTTP connection ``users_api``.
"""

import aiohttp
from airflow.providers.http.hooks.http import HttpAsyncHook
from airflow.sdk import dag, task

from taskiter_runner import ItemPolicy, resource


@resource
async def http_session():
    async with aiohttp.ClientSession() as session:
        yield session


@dag(params={"ids": [1, 2, 3]})
def tolerant_lookups():
    @task
    def wanted(params):
        return params["ids"]

    policy = ItemPolicy(timeout=30, rate_limit="100/s", tolerated_failures="5%", label="user {user_id}")

    @task(task_concurrency=32, item_policy=policy)
    async def name_of(user_id, session):
        response = await HttpAsyncHook("GET", "users_api").run(session=session, endpoint=f"users/{user_id}")
        return (await response.json())["name"]

    @task
    def summarize(names):
        return {"found": len(names), "missing": [failure.label for failure in names.failures]}

    summarize(name_of.partial(session=http_session()).iterate(user_id=wanted()))


tolerant_lookups()
