"""Groups of three steps that do next to nothing, so that what is measured is the passing from one to the next."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

from airflow.sdk import DAG, task, task_group
from common import check, echo, numbers

from taskiter_runner import resource

NAMES = ("first", "second", "last")
WIDTH = os.cpu_count()

with DAG("steps"):

    @task_group
    def work(x):
        for name in NAMES:
            x = task(echo, task_id=name)(x)
        return x

    check(work.iterate(x=numbers()))

with DAG("steps_in_pools"):

    @task
    def work(items):
        with ThreadPoolExecutor(WIDTH) as first, ThreadPoolExecutor(WIDTH) as second, ThreadPoolExecutor(WIDTH) as last:
            return list(last.map(echo, second.map(echo, first.map(echo, items))))

    check(work(numbers()))

with DAG("steps_spdl"):

    @task
    def work(items):
        from spdl.pipeline import PipelineBuilder

        builder = PipelineBuilder().add_source(items)
        for name in NAMES:
            builder.pipe(echo, concurrency=WIDTH, name=name)
        pipeline = builder.add_sink(1000).build(num_threads=len(NAMES) * WIDTH, max_failures=0)
        with pipeline.auto_stop():
            return sorted(pipeline)

    check(work(numbers()))


SIZE = 5_000_000

with DAG("steps_in_memory"):

    @task(do_xcom_push=False)
    def make(x):
        return x.to_bytes(8) * (SIZE // 8)  # Every page is written, so all of it is resident.

    @task(task_concurrency=10)
    def slow(value):
        time.sleep(0.05)
        return int.from_bytes(value[-8:]) if len(value) == SIZE else None

    @task_group(task_concurrency=50)
    def work(x):
        return slow(task(echo, task_id="pass_on", do_xcom_push=False)(make(x)))

    check(work.iterate(x=numbers()))


@resource
def calls_file():
    with open(os.environ["CALLS_FILE"], "ab", buffering=0) as file:
        yield file


with DAG("steps_failing", default_args={"retries": 1, "retry_delay": 0}):

    @task(retries=0)
    def noted(x, name, calls):
        calls.write(f"{name} {x}\n".encode())
        if name == "last" and x % 100 == 0 and "OUTAGE" in os.environ:
            raise ValueError("this step fails in the first try")
        return x

    @task_group
    def work(x):
        for name in NAMES:
            x = noted.override(task_id=name)(x, name, calls_file())
        return x

    check(work.iterate(x=numbers()))
