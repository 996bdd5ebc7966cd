import ctypes
import os
import re
import signal
import subprocess
import time
from datetime import timedelta

from airflow.sdk import dag, get_parsing_context, task
from kit import note

from taskiter_runner import ItemPolicy
from taskiter_runner.engine.attempt import Attempt

RUNNING = get_parsing_context().dag_id


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


@dag
def an_item_that_holds_the_gil_past_its_timeout_ends_the_try():
    stored = []
    if RUNNING == "an_item_that_holds_the_gil_past_its_timeout_ends_the_try":
        os.environ["AIRFLOW__TASKITER__CHECKPOINT_SECONDS"] = "0.1"
        Attempt.time_left = lambda *_: 600  # No item times out just because the machine is slow.

    @task(retries=1, task_concurrency=1, item_policy=ItemPolicy(timeout=0.5), on_success_callback=stored.append)
    def work(x, ti=None):
        note("start")
        if x == "stuck" and ti.try_number == 1:
            while not stored:
                time.sleep(0.01)
            note("stuck", child=subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
            hold_the_gil()

    work.iterate(x=["quick", "stuck"])


@dag
def an_item_that_holds_the_gil_past_the_execution_timeout_ends_the_task():
    if RUNNING == "an_item_that_holds_the_gil_past_the_execution_timeout_ends_the_task":
        signal.getitimer = lambda _: (0, 0)  # Only the supervisor takes the time to be up.

    @task(execution_timeout=timedelta(seconds=600))
    async def work(x):
        re.fullmatch(r"(a+)+", x)

    work.iterate(x=["a" * 60 + "!"])


an_item_that_holds_the_gil_past_its_timeout_ends_the_try()
an_item_that_holds_the_gil_past_the_execution_timeout_ends_the_task()
