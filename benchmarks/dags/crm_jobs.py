"""Three jobs on the customer API, each iterated and as the loop that someone who knows the API's limits would write."""

import asyncio
import time

import aiohttp
from airflow.sdk import DAG, task
from common import check, numbers
from waiting import in_coroutines

from taskiter_runner import ItemPolicy, resource, source

URL = "{{ dag_run.conf['url'] }}"


def connect(url):
    return aiohttp.ClientSession(f"{url}/", raise_for_status=True, connector=aiohttp.TCPConnector(limit=0))


@resource
async def api(url):
    async with connect(url) as session:
        yield session


async def fetch(x, session):
    async with session.get(f"customers/{x}") as response:
        return (await response.json())["id"]


# -- A listing in pages, with a call for each entry

LISTING_WIDTH = 64


async def listed(session):
    cursor = ""
    while cursor is not None:
        async with session.get("customers", params={"cursor": cursor}) as response:
            page = await response.json()
        for customer in page["customers"]:
            yield customer["id"]
        cursor = page["next"]


with DAG("listing"):
    session = api(URL)
    work = task(fetch, task_id="work", task_concurrency=LISTING_WIDTH)
    check(work.partial(session=session).iterate(x=source(listed)(session)))

with DAG("listing_by_hand"):

    @task
    async def work(url):
        results, waiting = {}, asyncio.Queue(1000)

        async def lister():
            async for x in listed(session):
                await waiting.put(x)
            for _ in range(LISTING_WIDTH):
                await waiting.put(None)

        async def worker():
            while (x := await waiting.get()) is not None:
                results[x] = await fetch(x, session)

        async with connect(url) as session:
            await asyncio.gather(lister(), *(worker() for _ in range(LISTING_WIDTH)))
        return [results[x] for x in sorted(results)]

    check(work(URL))


# -- A cap on calls at once, which rises part of the way through

with DAG("adapting"):
    work = task(fetch, task_id="work", task_concurrency=256, item_policy=ItemPolicy(adaptive=True))
    check(work.partial(session=api(URL)).iterate(x=numbers()))

with DAG("adapting_by_hand"):

    @task
    async def work(items, url, dag_run=None):
        cap, (change, later_cap) = dag_run.conf["cap"], dag_run.conf["later_cap"]
        async with connect(url) as session:
            first = await in_coroutines(lambda x: fetch(x, session), items[:change], cap)
            return first + await in_coroutines(lambda x: fetch(x, session), items[change:], later_cap)

    check(work(numbers(), URL))


# -- A budget of tokens

BUDGET_WIDTH = 32


def tokens(x):
    return 10 + x * 37 % 181


async def embed(x, session):
    async with session.post("embeddings", json={"texts": ["word " * tokens(x)]}) as response:
        return x if (await response.json())["embeddings"] == [[tokens(x)]] else None


with DAG("budgeted"):
    rate = "{{ dag_run.conf['budget'] }} tokens per {{ dag_run.conf['budget_seconds'] }} seconds"
    work = task(
        embed, task_id="work", task_concurrency=BUDGET_WIDTH, item_policy=ItemPolicy(rate_limit=rate, cost=tokens)
    )
    check(work.partial(session=api(URL)).iterate(x=numbers()))

with DAG("budgeted_by_hand"):

    @task
    async def work(items, url, dag_run=None):
        per_token = 1.02 * dag_run.conf["budget_seconds"] / dag_run.conf["budget"]
        due = None

        async def paced(x):
            nonlocal due
            start = max(due or 0, time.monotonic())
            due = start + tokens(x) * per_token
            await asyncio.sleep(start - time.monotonic())
            while True:
                try:
                    return await embed(x, session)
                except aiohttp.ClientResponseError as error:
                    if error.status != 429:
                        raise
                    await asyncio.sleep(0.1)

        async with connect(url) as session:
            return await in_coroutines(paced, items, BUDGET_WIDTH)

    check(work(numbers(), URL))
