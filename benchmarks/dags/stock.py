"""Stock Airflow: nothing here iterates."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

from airflow.sdk import DAG, task
from common import check, count_in_order, echo, numbers

with DAG("empty"):
    check(task(echo, task_id="work")([]))

with DAG("bystander"):
    task(echo, task_id="work")(0)

with DAG("expanded"):
    check(task(echo, task_id="work").expand(x=numbers()))

with DAG("thread_pool"):

    @task
    def work(items):
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(echo, items))

    check(work(numbers()))

with DAG("plain_loop"):
    check(task(lambda items: list(map(echo, items)), task_id="work")(numbers()))

with DAG("mapped_upstream"):

    @task
    def read(values):
        start = time.perf_counter()
        return {"items": count_in_order(values), "seconds": time.perf_counter() - start}

    values = task(echo, task_id="work").expand(x=numbers())
    read.override(task_id="stock")(values)
    read.override(task_id="chunked")(values)

with DAG("large_upstream"):

    @task
    def large(x):
        return "x" * 2_700_000

    @task
    def first(values):
        return len(values[0])

    values = large.override(task_id="work").expand(x=numbers())
    first.override(task_id="stock")(values)
    first.override(task_id="chunked")(values)
