"""A paginated API, read and called over shared connections. It also runs under dag.test(), when this file is run."""

import aiohttp
from airflow.providers.http.hooks.http import HttpHook
from airflow.sdk import DAG, Connection, task

from taskiter_runner import resource, source


@resource
async def api():
    url = (await Connection.async_get("crm")).host
    async with aiohttp.ClientSession(f"{url}/") as session:
        yield session


@resource(per="thread")
def http():
    with (hook := HttpHook("GET", "crm")).get_conn() as session:
        yield lambda path: session.get(hook.url_from_endpoint(path)).json()


@source
async def customers(session):
    cursor = ""
    while cursor is not None:
        async with session.get("customers", params={"cursor": cursor}) as response:
            page = await response.json()
        for customer in page["customers"]:
            yield customer["id"]
        cursor = page["next"]


@source
def even(ids):
    yield from (id for id in ids if id % 2 == 0)


@task(task_concurrency=8)
async def enrich(id, session):
    async with session.get(f"customers/{id}") as response:
        return (await response.json())["id"]


@task(task_concurrency=4)
def again(id, get):
    return get(f"customers/{id}")["id"]


@task
def shown(ids):
    return list(ids)


with DAG("crm", tags=["steered"]) as dag:
    ids = enrich.partial(session=api()).iterate(id=customers(api()))
    shown(again.partial(get=http()).iterate(id=even(ids)))

if __name__ == "__main__":
    dag.test()
