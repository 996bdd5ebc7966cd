from airflow.sdk import DAG, task
from common import check, echo, numbers

with DAG("spread"):
    check(task(echo, task_id="work").spread(across=4).iterate(x=numbers()))
