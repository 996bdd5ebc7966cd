"""Each item returns the number of the try that ran it."""

import random
import threading

import diary
from airflow.sdk import dag, task
from airflow.sdk.exceptions import AirflowSkipException


@dag(tags=["steered"])
def last_fails_once():
    @task
    def work(x, ti, dag_run):
        if ti.index == 2 and ti.try_number == 1:
            raise ValueError("text of the error")
        return (
            [ti.try_number, random.Random(ti.index).randbytes(size // 2).hex()]
            if (size := dag_run.conf.get("size"))
            else ti.try_number
        )

    work.iterate(x=["text of the input"] * 3)


@dag(tags=["steered"])
def all_skip():
    @task
    def work(x):
        diary.write("skipped", x)
        raise AirflowSkipException

    work.iterate(x=[1, 2])


@dag(tags=["steered"])
def first_hangs_once():
    @task(retries=1, task_concurrency=2)
    def work(x, ti):
        if x == 0 and ti.try_number == 1:
            threading.Event().wait()
        return ti.try_number

    work.iterate(x=range(5))


@dag(tags=["steered"])
def lazy_upstreams():
    @task
    def source(x):
        return x

    @task
    def work(x, ti, shared=None):
        if x == "last" and ti.try_number < 3:
            raise ValueError
        return ti.try_number

    mapped = source.expand(x=[0, 1])
    work.override(task_id="as_shared").partial(shared=mapped.map(str)).iterate(x=[0, 1, "last"])
    work.override(task_id="as_items").iterate(x=mapped.concat(mapped.map(lambda _: "last")))


last_fails_once()
all_skip()
first_hangs_once()
lazy_upstreams()
