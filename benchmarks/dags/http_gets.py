"""Item ``i`` fetches that customer."""

import threading
from concurrent.futures import ThreadPoolExecutor

import requests
from airflow.providers.http.operators.http import HttpOperator
from airflow.sdk import DAG, Connection, task
from common import check, numbers
from waiting import in_coroutines

from taskiter_runner import ItemPolicy, resource

WIDTH = 32

for dag_id, policy in {"http_operator": ItemPolicy(reuse_hooks=True), "http_operator_by_default": ItemPolicy()}.items():
    with DAG(dag_id):
        fetched = HttpOperator.partial(
            task_id="work",
            http_conn_id="crm",
            method="GET",
            response_filter=lambda response: response.json()["id"],
            task_concurrency=WIDTH,
            item_policy=policy,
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


async def fetch(x, session):
    async with session.get(f"customers/{x}") as response:
        return (await response.json())["id"]


@resource
async def api(url):
    import aiohttp  # Here, or the Dags above would pay for it.

    async with aiohttp.ClientSession(f"{url}/", raise_for_status=True) as session:
        yield session


with DAG("aiohttp_resource"):
    fetching = task(fetch, task_id="work", task_concurrency=WIDTH).partial(session=api("{{ conn.crm.host }}"))
    check(fetching.iterate(x=numbers()))

with DAG("aiohttp_by_hand"):

    @task
    async def work(items, url):
        import aiohttp

        async with aiohttp.ClientSession(f"{url}/", raise_for_status=True) as session:
            return await in_coroutines(lambda x: fetch(x, session), items, WIDTH)

    check(work(numbers(), "{{ conn.crm.host }}"))
