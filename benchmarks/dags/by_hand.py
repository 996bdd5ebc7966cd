"""The loops that a careful programmer would write inside one plain task."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from airflow.sdk import DAG, task
from common import check, numbers
from waiting import call, in_coroutines, wait_a_second, wait_briefly, wait_in_thread

with DAG("threaded_waits_by_hand"):

    @task
    def work(items):
        with ThreadPoolExecutor(64) as pool:
            return list(pool.map(wait_in_thread, items))

    check(work(numbers()))

with DAG("async_waits_by_hand"):

    @task
    async def work(items):
        return await in_coroutines(wait_briefly, items, 64)

    check(work(numbers()))

with DAG("wide_waits_by_hand"):

    @task
    async def work(items):
        return await in_coroutines(wait_a_second, items, 10_000)

    check(work(numbers()))

with DAG("http_calls_by_hand"):

    @task
    async def work(items, url):
        return await in_coroutines(partial(call, url=url), items, 64)

    check(work(numbers(), "{{ dag_run.conf.service }}/slow"))
