"""
A Dag that selects ids from a database, and fetches each user with a deferrable HTTP operator. No triggerer is needed.

It uses two connections: ``users_db``, a database with a table ``users``, and ``users_api``, an HTTP service.
"""

from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.providers.http.operators.http import HttpOperator
from airflow.sdk import DAG, task


def path_of(row):
    return f"users/{row[0]}"


@task
def count_names(users):
    return len({user["name"] for user in users})


with DAG("users_from_an_api"):
    ids = SQLExecuteQueryOperator(task_id="ids", conn_id="users_db", sql="SELECT id FROM users ORDER BY id")
    users = HttpOperator.partial(
        task_id="fetch",
        http_conn_id="users_api",
        method="GET",
        response_filter=lambda response: response.json(),
        deferrable=True,
        task_concurrency=100,
        retries=2,  # A retry fetches only the users that failed.
        retry_delay=60,
    ).iterate(endpoint=ids.output.map(path_of))
    count_names(users.output)
