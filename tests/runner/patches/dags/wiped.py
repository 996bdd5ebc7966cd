import os
from pathlib import Path

from airflow.sdk import DAG, task

with DAG("wiped"):

    @task(retries=2, task_concurrency=1)
    def work(x, ti, task_state_store):
        with Path(os.environ["AIRFLOW_HOME"], f"{ti.run_id}.items").open("a") as file:
            file.write(f"{ti.try_number}:{x} ")
        task_state_store.set("own", x)
        if (ti.try_number, x) == (1, "b"):
            raise ValueError("the first try fails")
        return x.upper()

    @task
    def read(values):
        return list(values)

    read(work.iterate(x=["a", "b"]))
