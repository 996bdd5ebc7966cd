from airflow.sdk import DAG, task
from common import check, echo, numbers
from waiting import call

from taskiter_runner import ItemPolicy


def compute(x):
    total = 0
    for step in range(2_000_000):
        total += step % 7
    return x


with DAG("default_policy"):
    check(task(echo, task_id="work", item_policy=ItemPolicy()).iterate(x=numbers()))

with DAG("throttled"):
    policy = ItemPolicy(retries=8, retry_delay=0.1, rate_limit="200/s")
    work = task(call, task_id="work", task_concurrency=64, item_policy=policy)
    check(work.partial(url="{{ dag_run.conf.service }}/throttled").iterate(x=numbers()))

with DAG("cpu_in_threads"):
    check(task(compute, task_id="work", task_concurrency=2).iterate(x=numbers()))

with DAG("cpu_in_processes"):
    check(
        task(compute, task_id="work", task_concurrency=2, item_policy=ItemPolicy(run_in="process")).iterate(x=numbers())
    )
