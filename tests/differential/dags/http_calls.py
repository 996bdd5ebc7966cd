"""Dags that call an HTTP service."""

import aiohttp
from airflow.providers.http.hooks.http import HttpAsyncHook
from airflow.providers.http.operators.http import HttpOperator
from airflow.sdk import task
from both_ways import CALLBACKS, both_ways, collect


@both_ways()
def requests(over):
    @task
    async def hooked(user_id):
        async with aiohttp.ClientSession() as session:
            response = await HttpAsyncHook("GET", "users_api").run(session=session, endpoint=f"users/{user_id}")
            return (await response.json())["name"]

    get = {
        "http_conn_id": "users_api",
        "method": "GET",
        "data": {"at": "{{ ti.map_index }}"},
        "response_filter": lambda response: list(response.json().values()),
    }
    missing = HttpOperator.partial(task_id="missing", deferrable=True, **get, **CALLBACKS)
    over(missing, endpoint=["users/-1"])
    collect(
        over(HttpOperator.partial(task_id="plain", **get), endpoint=["users/1", "users/2"]),
        over(HttpOperator.partial(task_id="deferred", deferrable=True, **get), endpoint=["users/1", "users/2"]),
        over(hooked, user_id=[1, 2]),
    )
