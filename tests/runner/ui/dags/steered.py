"""Dags that a test steers. An item that waits for a word goes on once the run's folder has a file of that name."""

import time
from pathlib import Path

from airflow.sdk import DAG, Variable, get_current_context, task, task_group

from taskiter_runner import ItemPolicy, Limit, source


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
    work.spread(across=3).iterate(n=[0, 3, 8, 4, 1, 2, 5, 6, 7])


@task(task_concurrency=3, item_policy=ItemPolicy(key="order-{n}", retries=1, retry_delay=3600))
def ship(n, ti):
    if n == 498 and ti.try_number == 1:
        raise ConnectionError("the carrier is busy")
    if n > 498:
        wait_for("end")


with DAG("backing_off"):
    ship.iterate(n=range(1000))


def step(name, **options):
    @task(task_id=name, retries=0, **options)
    def run(n, *_):
        with (folder() / "calls").open("a") as calls:
            print(10 * STEPS.index(name) + n, file=calls)
        time.sleep(0.1 * (name == "embed"))
        if name == "store" and n == 2 and not (folder() / "fixed").exists():
            raise ValueError("the index is read-only")
        return n

    return run


STEPS = ["download", "split", "embed", "store"]


@task_group
def index(n):
    content = step("download")(n)
    return step("store")(content, step("embed", task_concurrency=1)(step("split")(content)))


with DAG("grouped"):
    index.iterate(n=range(5))


@task
def late(n):
    if n:
        wait_for("end")
        raise ValueError("at last")


with DAG("late_failure"):
    late.iterate(n=[0, 1])


@source
def slow_to_relist(dag_run, ti):
    yield from range(3)
    if ti.try_number > 1:
        wait_for("end", Path(dag_run.conf["folder"]))
    yield from range(3, 6)


@task(retries=1)
def relisted(n, ti):
    if n == 1 and ti.try_number == 1:
        raise ValueError("not yet")
    if n == 1:
        wait_for("end")


with DAG("relisting"):
    relisted.iterate(n=slow_to_relist())


@task
def documents():
    return Variable.get("documents", deserialize_json=True)


@task(item_policy=ItemPolicy(key="{document[0]}", incremental=True))
def embed(document):
    print("embedding", document[0])


with DAG("nightly"):
    embed.iterate(document=(listed := documents()))
    embed.override(task_id="spread").spread(across=2).iterate(document=listed)


@task(task_concurrency=1)
def call(tenant, n):
    if tenant == "revoked":
        raise PermissionError("the token is revoked")


def calls(task_id, tenant, **options):
    call.override(task_id=task_id, **options).iterate(tenant=[tenant, "globex"], n=range(4))


with DAG("held_back"):
    calls("limited", "<b>acme</b>", item_policy=ItemPolicy(rate_limit=Limit("1/h", per="{tenant}")))
    calls("braked", "revoked", item_policy=ItemPolicy(rate_limit=Limit("1000/s", per="{tenant}"), stop_after=2))
    calls("paused", "acme", task_concurrency="{{ 0 }}")
