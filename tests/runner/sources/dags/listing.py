"""A paginated API, read and called over shared connections. Running this file runs it under dag.test()."""

import aiohttp
from airflow.providers.http.hooks.http import HttpHook
from airflow.sdk import DAG, Connection, task

from taskiter_runner import ItemPolicy, resource, source


@resource
async def api():
    url = (await Connection.async_get("crm")).host
    async with aiohttp.ClientSession(f"{url}/", raise_for_status=True) as session:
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


@task(task_concurrency=8, item_policy=ItemPolicy(adaptive=True))
async def enrich(id, session):
    async with session.get(f"customers/{id}") as response:
        return (await response.json())["id"]


@task(
    task_concurrency=3, item_policy=ItemPolicy(key="{id}", batch_size=7, rate_limit="1000/s", cost=lambda id: len(id))
)
def again(id, get):
    return [get(f"customers/{each}")["id"] for each in id]


@task(item_policy=ItemPolicy(batch_size=100, run_in="process"))
def following(id, get):
    return [each + 1 for each in id]


@task
def shown(ids):
    return [[record.key, record.value] for record in ids.records()]


with DAG("crm", tags=["steered"]) as dag:
    ids = enrich.partial(session=api()).iterate(id=customers(api()))
    shown(following.partial(get=http()).iterate(id=again.partial(get=http()).iterate(id=even(ids))))

if __name__ == "__main__":
    dag.test()
