import random

from airflow.sdk import DAG, task
from common import numbers


def text(x, conf):
    length = conf["megabytes"] * 10**6
    return random.Random(x).randbytes(length // 2).hex() if conf["random"] else f"{x:08}" * (length // 8)


with DAG("megabytes_each"):

    @task
    def work(x, dag_run=None):
        return text(x, dag_run.conf)

    @task
    def check(results, dag_run=None):
        return sum(result == text(x, dag_run.conf) for x, result in enumerate(results))

    check(work.iterate(x=numbers()))
