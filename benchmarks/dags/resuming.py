import os
import random
from collections import Counter

from airflow.sdk import DAG, get_current_context, task
from common import count_in_order, numbers

with DAG("one_failure"):

    @task(retries=1, retry_delay=0)
    def work(x):
        if x == 0 and get_current_context()["ti"].try_number == 1:
            raise ValueError("this item fails once")
        return [x, os.getpid()]

    @task(task_id="check")
    def check_numbers(results):
        return count_in_order(x for x, _ in results)

    @task
    def count_by_process(results):
        return dict(Counter(str(pid) for _, pid in results))

    results = work.iterate(x=numbers())
    check_numbers(results)
    count_by_process(results)


def noise(seed, size):
    return random.Random(seed).randbytes(size // 2).hex()


with DAG("large_results"):

    @task
    def work(x, dag_run=None):
        return noise(x, dag_run.conf["size"])

    @task(task_id="check")
    def check_noise(results, dag_run=None):
        return sum(result == noise(x, dag_run.conf["size"]) for x, result in enumerate(results))

    check_noise(work.iterate(x=numbers()))
