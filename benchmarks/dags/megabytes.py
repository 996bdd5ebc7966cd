import base64
import random

from airflow.sdk import DAG, task
from common import echo, numbers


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


PIECE = 189_000


def megabyte(x):
    return base64.b64encode(random.Random(x).randbytes(750_000)).decode()


with DAG("megabyte_each"):

    @task
    def check(results):
        """Only every tenth is read, as that takes as long as storing it."""
        return len(results) * all(results[x] == megabyte(x) for x in range(0, len(results), 10))

    check(task(megabyte, task_id="work").iterate(x=numbers()))

with DAG("megabytes_in_pieces"):

    @task
    def work(items, ti=None):
        for x in items:
            value = megabyte(x)
            for start in range(0, len(value), PIECE):
                ti.xcom_push(f"{x}.{start}", value[start : start + PIECE])
        return len(items)

    task(echo, task_id="check")(work(numbers()))
