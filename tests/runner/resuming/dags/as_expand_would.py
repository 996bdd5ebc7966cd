import bz2
import gzip
import sqlite3
import threading

import diary
import numpy as np
from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import ItemPolicy, resource, source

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


with DAG("fail_fast_and_batches"):

    @source
    def users():
        yield from range(5000)

    @task(task_concurrency=4, item_policy=ItemPolicy(fail_fast=True, tolerated_failures="1%"))
    def call(user):
        diary.write("calls")
        raise PermissionError

    @task(item_policy=ItemPolicy(batch_size=2))
    def score(n):
        return np.array([(each, 10 * each) for each in n], dtype=[("n", int), ("score", int)])

    @task(do_xcom_push=False, item_policy=ItemPolicy(batch_size=3))
    def insert(row):
        return []

    call.iterate(user=users())
    score.iterate(n=[1, 2]) >> insert.iterate(row=[1, 2, 3])

with DAG("a_teardown_runs_if_any_item_of_its_setup_succeeded"):

    def create(name, ti=None):
        if name == "skip":
            raise AirflowSkipException
        assert name != "bad"
        ti.xcom_push("id", name.upper())
        return name

    def delete(made, ids):
        return [*made, *ids]

    for name, items in {"some": ["a", "bad"], "shares": ["a", "bad", "c"], "none": ["bad"], "skips": ["skip"]}.items():
        setup = task(create, task_id=name)
        made = (setup.spread(across=2) if name == "shares" else setup).iterate(name=items)
        deleting = task(delete, task_id=f"after_{name}", on_failure_callback=lambda _: diary.write("alarm"))
        deleting(made, made["id"]).as_teardown(setups=made)
        if name == "some":
            task(lambda name: name, task_id="each").iterate(name=made).as_teardown(setups=made)

with DAG("multiple_outputs_may_have_any_number_of_keys"):

    @task
    def count_words(page, ti=None) -> dict:
        return {"try": ti.try_number} | {f"word{page}-{n}": n for n in range(1 if page == 0 else 150)}

    @task
    def read(words, name, ti=None):
        by_index = ti.xcom_pull(name, key="word2-7", map_indexes=2)
        return [list(words), list(ti.xcom_pull(name, key="try")), by_index, ti.xcom_pull(name, key="absent")]

    for counted in (count_words, count_words.override(task_id="in_shares").spread(across=3)):
        words = counted.iterate(page=range(3))
        read.override(task_id=f"read_{words.operator.task_id}")(words["word1-149"], words.operator.task_id)
