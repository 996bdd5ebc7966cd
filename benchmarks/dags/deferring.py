from airflow.providers.http.operators.http import HttpOperator
from airflow.sdk import DAG, task
from common import count_in_order, numbers

GET = {"task_id": "work", "http_conn_id": "service", "method": "GET", "deferrable": True}


@task
def check(texts):
    return count_in_order(map(int, texts))


@task
def crowd_paths(dag_run=None):
    return [f"crowd/{x}?size={dag_run.conf['items']}" for x in range(dag_run.conf["items"])]


def slow_path(x):
    return f"slow/{x}"


with DAG("deferred"):
    check(HttpOperator.partial(**GET, task_concurrency=100).iterate(endpoint=numbers().map(slow_path)).output)

with DAG("deferred_expanded"):
    check(HttpOperator.partial(**GET).expand(endpoint=numbers().map(slow_path)).output)

with DAG("deferred_crowd"):
    check(HttpOperator.partial(**GET, task_concurrency=1000).iterate(endpoint=crowd_paths()).output)
