import os
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from airflow.sdk import Variable, dag, task


def observe():
    return {
        "stdin_is_the_channel": stat.S_ISSOCK(os.fstat(0).st_mode),
        "our_threads": any(thread.name.startswith("taskiter") for thread in threading.enumerate()),
        # Only the task's side: a worker that has supervised an iterated task hands its own imports down.
        "our_imports": any(name in sys.modules for name in ("taskiter_comms.channel", "taskiter_comms.adapter")),
    }


@dag
def a_task_that_does_not_iterate_keeps_the_stock_channel():
    task(observe)()


@task(run_as_user="nobody")
def as_another_user():
    with ThreadPoolExecutor(2) as threads:
        values = list(threads.map(Variable.get, ["held", "missing"], ["default"] * 2))
    print("logged after the change of user")
    return {**observe(), "values": values, "sudo_user": os.environ["SUDO_TARGET"]}


@dag(tags=["steered"])
def impersonated():
    as_another_user()


a_task_that_does_not_iterate_keeps_the_stock_channel()
impersonated()
