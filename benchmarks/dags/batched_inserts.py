"""Rows from a generator go into PostgreSQL, 1,000 to a transaction, by ``executemany`` or by ``COPY``."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

from airflow.providers.postgres.hooks.postgres import PostgresHook
from airflow.sdk import DAG, task

from taskiter_runner import ItemPolicy, resource, source

WIDTH, SIZE = 4, 1000


def orders(count):
    for number in range(int(count)):
        yield number, f"customer {number % 9973}", number * 0.25


def store(row, db, method):
    with db.cursor() as cursor:
        if method == "executemany":
            cursor.executemany("INSERT INTO orders VALUES (%s, %s, %s)", row)
        else:
            with cursor.copy("COPY orders FROM STDIN") as copy:
                for each in row:
                    copy.write_row(each)
    db.commit()


@resource(per="thread")
def warehouse():
    with closing(PostgresHook("dwh").get_conn()) as connection:
        yield connection


@task
def check():
    """Return how many distinct rows have arrived, if none has twice."""
    rows, distinct = PostgresHook("dwh").get_first("SELECT count(*), count(DISTINCT id) FROM orders")
    return rows if rows == distinct else -1


@task(task_id="work")
def by_hand(count, method):
    rows, reading = orders(count), threading.Lock()

    def worker(_):
        with closing(PostgresHook("dwh").get_conn()) as db:
            while True:
                with reading:
                    batch = list(islice(rows, SIZE))
                if not batch:
                    return
                store(batch, db, method)

    with ThreadPoolExecutor(WIDTH) as pool:
        list(pool.map(worker, range(WIDTH)))


COUNT = "{{ dag_run.conf['items'] }}"

for method in ("executemany", "copy"):
    with DAG(f"{method}_batches"):
        work = task(store, task_id="work", task_concurrency=WIDTH, item_policy=ItemPolicy(batch_size=SIZE))
        work.partial(db=warehouse(), method=method).iterate(row=source(orders)(COUNT)) >> check()

    with DAG(f"{method}_by_hand"):
        by_hand(COUNT, method) >> check()
