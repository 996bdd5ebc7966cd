import os
import time
from pathlib import Path

from airflow.sdk import dag, get_current_context, task
from airflow.sdk.exceptions import AirflowRuntimeError
from airflow.sdk.execution_time import task_runner
from pydantic import BaseModel

ITEMS, SHARES = 2000, 4
FOLDER = Path(os.environ["AIRFLOW_HOME"])


def note(kind, index):
    with (FOLDER / kind).open("a") as file:
        file.write(f"{index} {os.environ['WORKER']}\n")


class NoSuchRequest(BaseModel):
    type: str = "NoSuchRequest"


@dag
def supervisors():
    @task
    def ask(x):
        try:
            task_runner.SUPERVISOR_COMMS.send(NoSuchRequest())
        except AirflowRuntimeError:  # A stock supervisor never answers.
            return f"{os.environ['WORKER']} answered"

    @task
    def joined(*answers):
        return [answer for (answer,) in answers]

    joined(*(ask.override(task_id=name, queue=name).iterate(x=[1]) for name in ("first", "second")))


@dag
def killed_midway():
    @task
    def numbers():
        return list(range(ITEMS))

    # An item's success callback fires once its outcome is stored.
    @task(task_concurrency=1, retries=1, on_success_callback=lambda context: note("stored", context["ti"].index))
    def square(x):
        note("started", x)
        while x >= ITEMS // 2 and not (FOLDER / "go_on").exists():
            time.sleep(0.1)
        return [get_current_context()["ti"].index, x * x]

    @task
    def listed(values):
        return list(values)

    listed(square.spread(across=SHARES).iterate(x=numbers()))


supervisors()
killed_midway()
