"""A connection that commits in its teardown, and one item whose statement fails in the first try."""

import psycopg
from airflow.sdk import DAG, BaseHook, task

from taskiter_runner import ItemPolicy, resource


def connection():
    to = BaseHook.get_connection("dwh")
    with psycopg.connect(host=to.host, port=to.port, user=to.login, password=to.password, dbname=to.schema) as db:
        yield db


def insert(n, db, bad, then, ti):
    try:
        db.execute("INSERT INTO loaded VALUES (%s, %s, 1 / %s)", [ti.task_id, n, int((n, ti.try_number) != (bad, 1))])
    except psycopg.DataError:
        if then == "raise":
            raise
        db.rollback()
        insert(n, db, None, then, ti)


with DAG("teardown_commits"):
    for name, per, bad, then in [
        ("first", "thread", 0, "raise"),
        ("middle", "thread", 2, "raise"),
        ("recovers", "thread", 2, "rollback"),
        ("shared_first", "task", 0, "raise"),
    ]:
        policy = ItemPolicy(tolerated_failures=4)
        load = task(insert, task_id=name, retries=1, task_concurrency=1, item_policy=policy)
        load.partial(db=resource(per=per)(connection)(), bad=bad, then=then).iterate(n=range(4))
