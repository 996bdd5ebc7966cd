import bz2
import gzip
import sqlite3
import threading

import diary
from airflow.sdk import DAG, task

from taskiter_runner import resource, source

RETRY = {"retries": 1, "task_concurrency": 1}


def opener(name):
    """As if the Dag file were edited when something is written under that name."""
    return bz2.open if diary.lines(name) else gzip.open


def pack(n, opener, beside=None, ti=None):
    if n == 2 and ti.try_number == 1:
        diary.write(ti.task_id)
        raise ConnectionError
    return f"{opener.__module__} {ti.try_number}"


def counter():
    lock, calls = threading.Lock(), []

    def count():
        with lock:
            calls.append(1)

    return count


with DAG("a_callable_counts_by_its_name_and_data"):

    @resource
    def opened(opener):
        yield opener

    @source
    def rows():
        db = sqlite3.connect(":memory:")
        db.row_factory = sqlite3.Row
        yield from db.execute("SELECT 0 AS n UNION ALL SELECT 1 UNION ALL SELECT 2")

    @task(**RETRY)
    def unchanged(row, count, day, ti=None):
        count()
        return pack(row["n"], gzip.open, ti=ti)

    task(pack, task_id="partial", **RETRY).partial(opener=opener("partial")).iterate(n=[1, 2])
    task(pack, task_id="of_resource", **RETRY).partial(opener=opened(opener("of_resource"))).iterate(n=[1, 2])
    unchanged.partial(count=counter(), day="{{ ti.index }}").iterate(row=rows())

with DAG("shares_with_different_arguments_are_not_joined"):

    @task(retries=1)
    def work(n, opener, lock, ti=None):
        if n == 1:
            diary.write("first share")
        diary.wait_for("first share", 1)
        return pack(n, opener, ti=ti)

    work.partial(opener=opener("work__shares"), lock=threading.Lock()).spread(across=2).iterate(n=[1, 2])
    opaque = task(pack, task_id="opaque").partial(opener=gzip.open, beside=sqlite3.connect(":memory:"))
    opaque.spread(across=1).iterate(n=[1])
