import time
from pathlib import Path

from airflow.sdk import dag, task

from taskiter_runner import ItemPolicy

NAMES = [f"user{n}" for n in range(60)]
NAMES[5] = "<img src=x onerror=top.hacked=1>"
NAMES[15] = "=1+1"


@dag(tags=["steered"])
def shown():
    @task(task_concurrency=1, item_policy=ItemPolicy(label="{name}"))
    def greet(name, ti, dag_run):
        while ti.index == 30 and not Path(dag_run.conf["gate"]).exists():
            time.sleep(0.05)
        if ti.index % 10 == 5:
            raise ValueError(f"cannot greet {name}")

    @task
    def plain():
        pass

    greet.iterate(name=NAMES)
    plain()


shown()
