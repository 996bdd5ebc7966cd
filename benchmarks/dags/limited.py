"""Items that call the customer API under its limits. An item is its number, its tenant's account and its tokens."""

import time

import aiohttp
from airflow.sdk import DAG, task
from common import check, count_in_order, echo, numbers

from taskiter_runner import ItemPolicy, Limit, resource


@resource
async def session():
    async with aiohttp.ClientSession(raise_for_status=True) as opened:
        yield opened


@task
def calls(dag_run=None):
    runs = dag_run.conf["runs"]
    given = [(url, sizes[at % len(sizes)]) for url, count, sizes in runs for at in range(count)]
    return [{"x": x, "url": url, "size": size} for x, (url, size) in enumerate(given)]


async def embed(x, url, size, http):
    at = time.time()
    async with http.post(f"{url}/embeddings", json={"texts": ["a " * size]}):
        return x, at


@task(task_id="check")
def check_and_time(results, ti=None):
    ti.xcom_push("starts", [at for _, at in results])
    return count_in_order(x for x, _ in results)


def calling(dag_id, width=32, **policy):
    with DAG(dag_id):
        work = task(embed, task_id="work", task_concurrency=width, item_policy=ItemPolicy(**policy))
        check_and_time(work.partial(http=session()).iterate_kwargs(calls()))


calling("two_limits", rate_limit=["500/5s", Limit("50,000 tokens/5s", cost=lambda size: size)])
calling("tenants", width=64, rate_limit=Limit("40/2s", per="{url}"), retries=20, retry_delay=0.1)
calling("revoked", width=16, rate_limit=Limit("200/s", per="{url}"), stop_after=20)
calling("steered", rate_limit="{{ var.value.rate }}")

for dag_id, limit in (("many_values", Limit("10/min", per="tenant-{x}")), ("no_values", None)):
    with DAG(dag_id):
        check(task(echo, task_id="work", item_policy=ItemPolicy(rate_limit=limit)).iterate(x=numbers()))


def slow_at_first(x, dag_run=None):
    time.sleep(0.2 if x < dag_run.conf["items"] // 10 else 0.002)
    return x


for dag_id, key in (("uneven", None), ("uneven_keyed", "{x}")):
    with DAG(dag_id):
        work = task(slow_at_first, task_id="work", task_concurrency=2, item_policy=ItemPolicy(key=key))
        check(work.spread(across=4).iterate(x=numbers()))
