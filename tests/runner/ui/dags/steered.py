"""Dags that a test steers. An item that waits for a word goes on once the run's folder has a file of that name."""

import time
from pathlib import Path

from airflow.sdk import DAG, get_current_context, task

from taskiter_runner import ItemPolicy, source


def folder():
    return Path(get_current_context()["dag_run"].conf["folder"])


def wait_for(word, place=None):
    path = (place or folder()) / word
    while not path.exists():
        time.sleep(0.05)


@task(task_concurrency=4, item_policy=ItemPolicy(label="job {n}"))
def hang(n):
    if n == 1234:
        wait_for("end")
    elif n in (2998, 2999):
        wait_for("more")
        raise KeyError("late")
    elif n == 10:
        raise ValueError("early")


with DAG("hanging"):
    hang.iterate(n=range(3000))


@task(task_concurrency=2)
def resume(n, ti):
    if n % 30 == 0:
        if ti.try_number == 1:
            raise ValueError("not yet")
        time.sleep(2)


with DAG("resumed"):
    resume.iterate(n=range(2000))


@source
def pages(dag_run):
    yield from range(40)
    wait_for("end", Path(dag_run.conf["folder"]))


@task(task_concurrency=16, item_policy=ItemPolicy(batch_size=10, adaptive=True))
def stream(n):
    if 30 in n:
        wait_for("end")


with DAG("streaming"):
    stream.iterate(n=pages())


@task(task_concurrency=5, max_active_tis_per_dagrun=1, retries=1, retry_delay=3600)
def serial(n):
    if n == 15 and not (folder() / "fixed").exists():
        raise ValueError("broken")


with DAG("serial"):
    serial.spread(across=3).iterate(n=range(30))


@task(item_policy=ItemPolicy(label="row {n}"))
def work(n, ti):
    with (folder() / "calls").open("a") as calls:
        print(n, file=calls)
    print("working in try", ti.try_number)
    if n in (3, 4, 8) and not (folder() / "fixed").exists():
        raise ValueError(f"broken in try {ti.try_number}")
    return n


@task
def total(values):
    return sum(values)


with DAG("again"):
    total(work.iterate(n=range(10)))

with DAG("spread_again"):
    work.spread(across=3).iterate(n=range(9))
