"""Item ``i`` inserts and commits a row."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.providers.postgres.hooks.postgres import PostgresHook
from airflow.sdk import DAG, task
from common import check, numbers

from taskiter_runner import ItemPolicy, resource

WIDTH = 16
INSERT = "INSERT INTO numbers VALUES (%s, pg_backend_pid()) RETURNING x"

with DAG("sql_operator"):
    inserted = SQLExecuteQueryOperator.partial(
        task_id="work",
        conn_id="dwh",
        sql=INSERT,
        output_processor=lambda results, descriptions: [results[0][0][0]],
        task_concurrency=WIDTH,
        item_policy=ItemPolicy(reuse_hooks=True),
    ).iterate(parameters=numbers().map(lambda x: [x]))
    check(inserted.output)

with DAG("sql_operator_by_default"):
    operator = SQLExecuteQueryOperator.partial(
        task_id="work",
        conn_id="dwh",
        sql=INSERT,
        output_processor=lambda results, descriptions: [results[0][0][0]],
        task_concurrency=WIDTH,
    )
    check(operator.iterate(parameters=numbers().map(lambda x: [x])).output)


def insert(x, connection):
    with connection.cursor() as cursor:
        cursor.execute(INSERT, [x])
        [(inserted,)] = cursor.fetchall()
    connection.commit()
    return inserted


@resource(per="thread")
def warehouse():
    with closing(PostgresHook("dwh").get_conn()) as connection:
        yield connection


with DAG("sql_resource"):
    check(task(insert, task_id="work", task_concurrency=WIDTH).partial(connection=warehouse()).iterate(x=numbers()))

with DAG("sql_by_hand"):

    @task
    def work(items):
        own = threading.local()

        def connect():
            own.connection = PostgresHook("dwh").get_conn()

        with ThreadPoolExecutor(WIDTH, initializer=connect) as pool:
            return list(pool.map(lambda x: insert(x, own.connection), items))

    check(work(numbers()))
