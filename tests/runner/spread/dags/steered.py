import json
import os
from pathlib import Path

from airflow.sdk import dag, get_current_context, task

from taskiter_runner import ItemPolicy


def folder():
    return Path(os.environ["AIRFLOW_HOME"], get_current_context()["run_id"])


def setting(name):
    return json.loads((folder() / "settings").read_text())[name]


def note(text):
    with (folder() / "notes").open("a") as file:
        file.write(f"{text}\n")


def work(x):
    note(x)
    if x in setting("bad"):
        raise ValueError("bad item")
    return x * setting("factor")


def alarm(context):
    with Path(os.environ["AIRFLOW_HOME"], context["run_id"], "notes").open("a") as file:
        file.write(f"alarm:{context['ti'].task_id}\n")


@task
def listed(values):
    return list(values)


@dag
def failing():
    policy = ItemPolicy(tolerated_failures=1)
    retried = task(work, retries=1, task_concurrency=1, item_policy=policy, on_failure_callback=alarm)
    listed(retried.spread(across=2).iterate(x=range(6)))


@dag
def changing():
    across, items = (task(setting, task_id=name)(name) for name in ("across", "items"))
    listed(task(work).spread(across=across).iterate(x=items))


failing()
changing()
