"""Items that return which client they got. When this file is run, it calls dag.test()."""

import os
import threading
import time
import uuid
from functools import cached_property

from airflow.sdk import DAG, BaseHook, task
from clock import LONG, skip_ahead

from taskiter_runner import ItemPolicy


class SlowHook(BaseHook):
    def __init__(self, seconds=0):
        super().__init__()
        self.seconds = seconds

    @cached_property
    def client(self):
        time.sleep(self.seconds)
        return Client()


class Client:
    def __init__(self):
        self.name = uuid.uuid4().hex


@task
def which(x):
    return [f"{os.getpid()} {threading.get_ident()}", SlowHook().client.name]


@task
async def awaited(x):
    return SlowHook().client.name


@task
def slow(x):
    SlowHook(0.2).client  # noqa: B018


used, may_end = [], threading.Lock()
may_end.acquire()  # Unlike a wait for an event, one for a lock can't be interrupted.


@task
def troubled(trouble):
    used.append(SlowHook().client.name)
    if trouble == "hang":
        skip_ahead()
        may_end.acquire()
    elif trouble == "raise":
        raise OSError
    elif trouble == "release":
        may_end.release()
    return [used.index(each) for each in used]


@task
def show(results):
    return list(results)


def add(function, name, values, width=1, **policy):
    iterated = function.override(task_id=name, task_concurrency=width, item_policy=ItemPolicy(**policy))
    show.override(task_id=f"show_{name}")(iterated.iterate(**values))


with DAG("reusing"):
    add(which, "threads", {"x": range(40)}, 4, reuse_hooks=True)
    add(which, "processes", {"x": range(40)}, 2, reuse_hooks=True, run_in="process")
    add(awaited, "awaited", {"x": range(4)}, reuse_hooks=True)
    troubles = {"trouble": ["", "hang", "release", "", "raise", "", ""]}
    add(troubled, "troubled", troubles, reuse_hooks=True, timeout=LONG, tolerated_failures=2)
    for run_in in ("thread", "process"):
        slow.override(task_id=f"slow_{run_in}", task_concurrency=2, item_policy=ItemPolicy(run_in=run_in)).iterate(
            x=range(24)
        )

with DAG("reusing_in_process", tags=["steered"]) as dag:
    add(which, "asked", {"x": range(3)}, reuse_hooks=True)
    add(which, "not_asked", {"x": range(3)})

if __name__ == "__main__":
    dag.test()
