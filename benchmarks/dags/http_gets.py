"""Item ``i`` fetches that customer."""

import threading
from concurrent.futures import ThreadPoolExecutor

import requests
from airflow.providers.http.operators.http import HttpOperator
from airflow.sdk import DAG, Connection, task
from common import check, numbers
from waiting import in_coroutines

from taskiter_runner import ItemPolicy

WIDTH = 32

with DAG("http_operator"):
    fetched = HttpOperator.partial(
        task_id="work",
        http_conn_id="crm",
        method="GET",
        response_filter=lambda response: response.json()["id"],
        task_concurrency=WIDTH,
        item_policy=ItemPolicy(reuse_hooks=True),
    ).iterate(endpoint=numbers().map(lambda x: f"customers/{x}"))
    check(fetched.output)

with DAG("requests_by_hand"):

    @task
    def work(items):
        own, url = threading.local(), Connection.get("crm").host

        def connect():
            own.session = requests.Session()

        def fetch(x):
            response = own.session.get(f"{url}/customers/{x}")
            response.raise_for_status()
            return response.json()["id"]

        with ThreadPoolExecutor(WIDTH, initializer=connect) as pool:
            return list(pool.map(fetch, items))

    check(work(numbers()))

with DAG("aiohttp_by_hand"):

    @task
    async def work(items, url):
        import aiohttp

        async def fetch(x):
            async with session.get(f"{url}/customers/{x}") as response:
                return (await response.json())["id"]

        async with aiohttp.ClientSession(raise_for_status=True) as session:
            return await in_coroutines(fetch, items, WIDTH)

    check(work(numbers(), "{{ conn.crm.host }}"))
