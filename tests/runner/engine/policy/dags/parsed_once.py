import os
import threading
from pathlib import Path

from airflow.sdk import DAG, get_parsing_context, task

from taskiter_runner import ItemPolicy

NAME = "a_dag_file_that_a_worker_cannot_parse_fails_the_task_with_the_cause"

if get_parsing_context().dag_id == NAME:
    Path(os.environ["AIRFLOW_HOME"], "parsed-once").touch(exist_ok=False)
    threading.Thread(target=threading.Event().wait, name="listener", daemon=True).start()

with DAG(NAME):
    task(lambda x: x, task_id="work", item_policy=ItemPolicy(run_in="process", tolerated_failures=1)).iterate(x=[0])
