"""What a task's source, resources and items do, written down in order for the test."""

import json
import os
import threading
import time
from pathlib import Path

from airflow.sdk import get_current_context, task


def _file(ti=None):
    ti = ti or get_current_context()["ti"]
    return Path(os.environ["AIRFLOW_HOME"], f"{ti.dag_id}-{ti.run_id}-{ti.task_id}.log")


def write(what, value=None, ti=None):
    ti = ti or get_current_context()["ti"]
    where = f"{os.getpid()}/{threading.get_native_id()}"
    with _file(ti).open("a") as file:
        print(json.dumps([what, value, ti.try_number, where]), file=file, flush=True)


def count(what):
    return _file().read_text().count(f'["{what}"') if _file().exists() else 0


def wait_for(what, times=1):
    while count(what) < times:
        time.sleep(0.01)


@task(trigger_rule="all_done")
def seen(results):
    """``results`` are by task id."""
    return {name: list(result) for name, result in results.items()}


def show(*outputs):
    seen({output.operator.task_id: output for output in outputs})
