"""A long, slow run with its clock sped up. Only this Dag's tasks load this file."""

import time

from airflow.sdk import DAG, task
from common import check, numbers

from taskiter_runner.task import recorder, saver

# No option brings checkpoints closer together than these pauses.
assert recorder._SECONDS_BETWEEN_BLOCKS and saver._LOOK_SECONDS
recorder._SECONDS_BETWEEN_BLOCKS = saver._LOOK_SECONDS = 0.002

with DAG("slow_run"):

    @task(retries=1, retry_delay=0, task_concurrency=1)
    def work(x, ti=None, dag_run=None):
        time.sleep(dag_run.conf["interval"])
        if x == dag_run.conf["items"] - 1 and ti.try_number == 1:
            raise ValueError("the last item fails once")
        return x

    check(work.iterate(x=numbers()))
