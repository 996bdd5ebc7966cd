"""Tasks that are steered by a file: which items there are, which fail, and which kills the task."""

import json
import os
import signal
import time
from pathlib import Path

from airflow.sdk import Asset, task
from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import ItemPolicy

HOME = Path(os.environ["AIRFLOW_HOME"])


def plan(dag):
    return json.loads((HOME / f"plan-{dag.dag_id}").read_text())


def work(x, ti=None, dag=None, task_state_store=None, outlet_events=None):
    with (HOME / f"calls-{dag.dag_id}").open("a") as file:
        file.write(f"{x}\n")
    steering = plan(dag)
    while x in plan(dag).get("wait", ()):
        time.sleep(0.05)
    if steering.get("kill") == [x, ti.try_number]:
        os.kill(os.getpid(), signal.SIGKILL)
    if x in steering.get("count", ()):
        task_state_store.set("calls", task_state_store.get("calls", 0) + 1)
        ti.xcom_push("calls", task_state_store.get("calls"))
    if x in steering.get("fail", ()):
        raise ValueError(f"{x} is bad")
    if x in steering.get("skip", ()):
        raise AirflowSkipException
    ti.xcom_push("double", 2 * x)
    if x < 2:
        outlet_events[Asset(dag.dag_id)].extra = {"x": x}
    return [x, ti.try_number, "." * steering.get("padding", 0)]


@task
def items(dag=None):
    return plan(dag)["items"]


@task(trigger_rule="none_failed")
def read(result, ti=None):
    assert list(ti.xcom_pull("work", key="double")) == [2 * x for x, *_ in result]
    return {
        "values": [value[:2] for value in result],
        "others": [[each.key, each.state, each.try_number, each.input] for each in result.records() if not each.value],
        "calls": list(ti.xcom_pull("work", key="calls") or []),
    }


def define(dag, across=None, retries=0, **policy):
    options = {"task_concurrency": 1, "retries": retries, "outlets": [Asset(dag.dag_id)]}
    target = task(work, item_policy=ItemPolicy(**policy), **options)
    read((target.spread(across=across) if across else target).iterate(x=items()))
