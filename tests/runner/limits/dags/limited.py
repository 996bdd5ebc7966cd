import json
from urllib.request import Request, urlopen

from airflow.sdk import DAG, task, task_group

from taskiter_runner import ItemPolicy, Limit
from taskiter_runner.task import steering

steering.INTERVAL = 0.2


def embed(x, url):
    with urlopen(Request(f"{url}/embeddings", json.dumps({"texts": ["word"]}).encode()), timeout=60):
        return x


@task
def calls(dag_run=None):
    return [{"x": x, "url": url} for x, url in enumerate(dag_run.conf["urls"])]


@task
def listed(values):
    return list(values)


@task_group(task_concurrency=8)
def pipeline(x, url):
    policy = ItemPolicy(rate_limit=Limit("500/s", per="{url}"), stop_after=3, run_in="process")
    return task(embed, task_concurrency=2, item_policy=policy)(task(lambda x: x, task_id="first")(x), url)


with DAG("revoked", tags=["steered"]):
    policy = ItemPolicy(rate_limit=Limit("500/s", per="{url}"), stop_after=3)
    listed(task(embed, task_id="work", task_concurrency=2, item_policy=policy).iterate_kwargs(calls()))

with DAG("revoked_in_a_group", tags=["steered"]):
    listed(pipeline.override(group_id="work").iterate_kwargs(calls()))

with DAG("steered", tags=["steered"]):
    policy = ItemPolicy(rate_limit=Limit("{{ var.value.token_rate }}", per="{url}"))
    listed(task(embed, task_id="work", item_policy=policy).iterate_kwargs(calls()))
