"""Each item returns the number of the try that ran it."""

import threading

import diary
from airflow.sdk import dag, task
from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import ItemPolicy


@dag
def a_retry_runs_only_the_items_that_did_not_succeed_or_skip():
    @task(retries=2)
    def work(x, ti):
        diary.write("retry", f"{ti.try_number}:{x}")
        ti.xcom_push("pushed", [x, ti.try_number])
        if x == "skips":
            raise AirflowSkipException
        if ti.try_number <= {"fails": 1, "fails twice": 2}.get(x, 0):
            raise ValueError
        return ti.try_number

    work.iterate(x=["fine", "fails twice", "skips", "fails", "fine"])


def last_fails_once(x, ti, shared=None):
    if x == "last" and ti.try_number == 1:
        diary.write(ti.task_id)
        raise ValueError
    return ti.try_number


def mended(x, ti):
    return -ti.try_number


@dag(default_args={"retries": 1})
def changes():
    """Each task is defined another way once it has failed."""

    def work(name, first, second):
        options = {"function": last_fails_once, "x": [1, 2], **(second if diary.lines(name) else first)}
        function, items, partial = options.pop("function"), options.pop("x"), options.pop("partial", {})
        task(task_id=name, **options)(function).partial(**partial).iterate(x=[*items, "last"])

    work("item", {}, {"x": ["1", 2]})
    work("partial", {"partial": {"shared": {1: "a"}}}, {"partial": {"shared": {"1": "a"}}})
    work("params", {"params": {"limit": 1}}, {"params": {"limit": 2}})
    work("revision", {}, {"item_policy": ItemPolicy(revision=2)})
    work("code", {}, {"function": mended, "task_concurrency": 7, "item_policy": ItemPolicy(timeout=600)})
    work("rendering", *[{"partial": {"shared": "{{ ti.try_number if ti.index else 0 }}"}}] * 2)
    work("no_fingerprint", *[{"x": [threading.Lock(), 2]}] * 2)


a_retry_runs_only_the_items_that_did_not_succeed_or_skip()
changes()
