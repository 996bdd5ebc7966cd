"""Ordinary jobs that are interrupted, and have to end as if they had not been."""

import os
import signal
import sqlite3
import time
from contextlib import closing

import diary
from airflow.sdk import dag, task
from airflow.sdk.log import mask_secret

from taskiter_runner import ItemPolicy, records, resource, source
from taskiter_runner.sdk.state import CheckpointStorage
from taskiter_runner.storage.checkpoints.header import read_header
from taskiter_runner.storage.checkpoints.stream import StreamReader

RETRIED = {"retries": 1, "task_concurrency": 1}


@task
def read(values):
    return list(values)


@task(trigger_rule="all_done")
def read_records(found):
    return {"states": [[each.key, each.state] for each in found], "error": found.error}


def stored(item_state, count):
    """Wait until the checkpoint has so many rows."""
    while rows_in(CheckpointStorage(None, item_state._store)) < count:
        time.sleep(0.05)


def rows_in(storage):
    header = read_header(storage, 1)
    readers = [StreamReader(storage, each, print) for each in (header.streams if header else ())]
    return sum(segment.counts[0] for reader in readers for segment in reader.segments(lambda: None))


@dag(tags=["steered"])
def truncate_then_load():
    @task
    def truncate(ti):
        time.sleep(0.2 * (ti.try_number - 1))  # SQLite keeps a duration only to the millisecond.
        diary.path("table").write_text("")

    @task(task_concurrency=1)
    def load(row, ti):
        assert row != "c" or ti.try_number > 2
        diary.write("table", row)

    truncate() >> load.iterate(row=["a", "b", "c"])


@dag(tags=["steered"])
def upstream_reruns_an_item():
    @task
    def first(x):
        return x

    @task
    def second(x, ti):
        assert x != 2 or ti.try_number > 2
        return ti.try_number

    second.iterate(x=first.iterate(x=[0, 1, 2]))


@dag
def an_item_keeps_its_own_remote_job():
    @source
    def regions(ti):
        yield from ["north", "east"] if ti.try_number == 1 else ["south", "east", "north"]

    def export(region, ti, task_state_store):
        if task_state_store.get("job") is None:
            task_state_store.set("job", f"{region} {ti.try_number}")
        assert ti.try_number == 2
        return task_state_store.get("job")

    for name, policy in {"plain": ItemPolicy(), "keyed": ItemPolicy(key="{region}", run_in="process")}.items():
        task(export, task_id=name, item_policy=policy, **RETRIED).iterate(region=regions())


@dag
def an_outbox_loses_no_item():
    @source
    def unsent(box):
        yield from [name for name in "abcd" if name not in diary.lines(box)]

    def send(name, box, ti):
        if name == "d" and ti.try_number == 1:
            diary.write(box, name)  # It has left the outbox, and still fails.
        assert name in "ab" or ti.try_number == 2
        diary.write(box, name)
        return name

    keyed = task(send, task_id="keyed", item_policy=ItemPolicy(key="{name}"), **RETRIED)
    read(keyed.partial(box="keyed").iterate(name=unsent("keyed")))
    plain = task(send, task_id="plain", retries=2).partial(box="plain").iterate(name=unsent("plain"))
    read_records(records(plain))


@dag
def a_resource_that_commits_in_its_teardown_loses_no_row():
    @resource(per="thread")
    def database(name, ti):
        with closing(sqlite3.connect(diary.path(f"{name}.db"))) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS rows (n)")
            yield db
            assert name != "teardown_fails" or ti.try_number == 2

    def insert(n, db, ti, task_state_store):
        if n == 2 and ti.try_number == 1 and ti.task_id != "teardown_fails":
            stored(task_state_store, 2)
            os.kill(os.getpid(), signal.SIGTERM if ti.task_id == "stopped" else signal.SIGKILL)
            time.sleep(0.2)
            return
        db.execute("INSERT INTO rows VALUES (?)", [n])
        if ti.task_id == "commits_itself":
            db.commit()

    for name in ("teardown_fails", "killed", "stopped", "commits_itself"):
        task(insert, task_id=name, **RETRIED).partial(db=database(name)).iterate(n=[0, 1, 2])
    in_workers = task(
        insert, task_id="worker_dies", item_policy=ItemPolicy(run_in="process", tolerated_failures=1), **RETRIED
    )
    in_workers.partial(db=database("worker_dies")).iterate(n=[0, 1, 2])


@dag
def a_kept_item_gets_the_callback_that_it_missed():
    def note(context):
        ti = context["ti"]
        if ti.index == 1 and ti.try_number == 1:
            stored(context["task_state_store"], 4)
            os.kill(os.getpid(), signal.SIGKILL)
        diary.write(
            "called back", f"{ti.index} {ti.try_number} {ti.xcom_pull('work', key='own', map_indexes=ti.index)}"
        )

    @task(on_success_callback=note, **RETRIED)
    def work(x, ti):
        ti.xcom_push("own", x)
        return ti.try_number

    work.iterate(x=["a", "b", "c"])


def lookup(ti):
    if ti.try_number == 2:
        raise ConnectionError("the secrets backend is down")
    return "host"


@dag(user_defined_macros={"lookup": lookup})
def a_failed_lookup_replaces_no_success():
    @task(retries=2, item_policy=ItemPolicy(tolerated_failures=1))
    def work(x, host, ti):
        assert x == 0 or ti.try_number > 1
        return ti.try_number

    work.partial(host="{{ lookup(ti) if ti.index == 0 else '' }}").iterate(x=[0, 1, 2])


@resource
def session():
    yield "open"


@dag(user_defined_macros={"lookup": lookup})
def nor_does_it_beside_a_resource():
    @task(retries=2, item_policy=ItemPolicy(tolerated_failures=1))
    def work(x, host, session, ti):
        assert x == 0 or ti.try_number > 1
        return ti.try_number

    work.partial(host="{{ lookup(ti) if ti.index == 0 else '' }}", session=session()).iterate(x=[0, 1, 2])


@dag(tags=["steered"])
def batch_pushes():
    @task(item_policy=ItemPolicy(batch_size=3))
    def insert(row, ti):
        ti.xcom_push("ids", row)
        return [ti.try_number] * len(row)

    @task
    def total(ti):
        return sorted(each for pushed in ti.xcom_pull("insert", key="ids") for each in pushed)

    insert.iterate(row=list(range(6))) >> total()


@dag
def an_error_of_no_item_is_in_the_records():
    @source
    def pages():
        yield 1
        raise ConnectionError("page 2 is gone")

    @task
    def work(x):
        return x

    read_records(records(work.iterate(x=pages())))


@dag
def no_secret_is_stored():
    secret = "".join(["made-up", '"', "passwört"])

    @source
    def links():
        yield from [f"sftp://me:{secret}@files.invalid/{name}" for name in ("lost", "early", "late")]

    def get(link, ti):
        if link.endswith("lost"):  # Before anything has told the task that it is a secret.
            raise ConnectionError(link)
        mask_secret(secret)
        assert link.endswith("early") or (ti.try_number == 2 and ti.task_id == "retried")
        return ti.try_number

    @task(trigger_rule="all_done")
    def describe(found):
        return [[each.key.partition("~")[0], each.value, each.input, each.input_is_masked] for each in found]

    policy = ItemPolicy(key="{link}", label="{link}", tolerated_failures=1)
    describe(records(task(get, task_id="retried", item_policy=policy, **RETRIED).iterate(link=links())))
    task(get, task_id="failed", item_policy=policy, task_concurrency=1).iterate(link=links())


no_secret_is_stored()
truncate_then_load()
upstream_reruns_an_item()
an_item_keeps_its_own_remote_job()
an_outbox_loses_no_item()
a_resource_that_commits_in_its_teardown_loses_no_row()
a_kept_item_gets_the_callback_that_it_missed()
a_failed_lookup_replaces_no_success()
nor_does_it_beside_a_resource()
batch_pushes()
an_error_of_no_item_is_in_the_records()
