"""Dags that query a database."""

from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from both_ways import both_ways, collect


@both_ways()
def queries(over):
    query = SQLExecuteQueryOperator.partial(task_id="query", conn_id="users_db", sql="users.sql", params={"most": 2})
    collect(over(query, parameters=[{"least": 1}, {"least": 1000}]))
