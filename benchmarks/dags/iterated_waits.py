from airflow.sdk import DAG, task
from common import check, numbers
from waiting import call, wait_a_second, wait_briefly, wait_in_thread

with DAG("threaded_waits"):
    check(task(wait_in_thread, task_id="work", task_concurrency=64).iterate(x=numbers()))

with DAG("async_waits"):
    check(task(wait_briefly, task_id="work", task_concurrency=64).iterate(x=numbers()))

with DAG("wide_waits"):
    check(task(wait_a_second, task_id="work", task_concurrency=10_000).iterate(x=numbers()))

with DAG("http_calls"):
    work = task(call, task_id="work", task_concurrency=64)
    check(work.partial(url="{{ dag_run.conf.service }}/slow").iterate(x=numbers()))
