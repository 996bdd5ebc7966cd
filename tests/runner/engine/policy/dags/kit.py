"""What the Dags of these tests share: notes that the test reads, and one piece of work as every kind of item."""

import asyncio
import json
import os
import time
from pathlib import Path

from airflow.sdk import BaseOperator, get_current_context, task
from airflow.triggers.base import BaseTrigger, TriggerEvent
from clock import skip_ahead

from taskiter_runner import ItemPolicy

KINDS = ("sync", "coroutine", "deferring", "process")
UNTIL_ITS_TIMEOUT = 10**6


def _file():
    ti = get_current_context()["ti"]
    return Path(os.environ["AIRFLOW_HOME"], f"{ti.dag_id}-{ti.run_id}-{ti.task_id}.notes")


def note(what, **more):
    ti = get_current_context()["ti"]
    line = {"what": what, "index": ti.index, "try": ti.try_number, "at": time.monotonic(), "pid": os.getpid(), **more}
    with _file().open("a") as file:
        file.write(json.dumps(line) + "\n")


def noted(what, index=None):
    lines = _file().read_text().split("\n")[:-1] if _file().exists() else []
    return [each for each in map(json.loads, lines) if each["what"] == what and index in (None, each["index"])]


def attempt():
    """The number of this item's attempt, over all tries."""
    return len(noted("start", get_current_context()["ti"].index))


@task(trigger_rule="all_done")
def seen(results):
    """``results`` are by task id."""
    return {
        name: {"values": [list(pair) for pair in result.items()], "failures": [list(each) for each in result.failures]}
        for name, result in results.items()
    }


def _begin_to_wait(seconds):
    if seconds == UNTIL_ITS_TIMEOUT:
        skip_ahead()
    return seconds


class Sleep(BaseTrigger):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def serialize(self):
        return "kit.Sleep", {"seconds": self.seconds}

    async def run(self):
        note("waiting")
        await asyncio.sleep(_begin_to_wait(self.seconds))
        yield TriggerEvent("woken")

    async def on_kill(self):
        note("trigger killed")


class Deferring(BaseOperator):
    def __init__(self, *, x, work, takes, **kwargs):
        super().__init__(**kwargs)
        self.x, self.work, self.takes = x, work, takes

    def execute(self, context):
        note("start")
        self.defer(trigger=Sleep(self.takes(self.x)), method_name="finish")

    def finish(self, context, event):
        return self.work(self.x)


def every_kind(work, xs, *, takes=lambda x: 0, kinds=KINDS, options=None, **policy):
    """Each item notes its start, waits for ``takes(x)`` seconds in its own way, and returns ``work(x)``."""

    def blocking(x):
        note("start")
        time.sleep(_begin_to_wait(takes(x)))
        return work(x)

    async def awaiting(x):
        note("start")
        try:
            await asyncio.sleep(_begin_to_wait(takes(x)))
        except asyncio.CancelledError:
            note("cancelled")
            raise
        return work(x)

    def make(kind):
        item_policy = ItemPolicy(run_in="process" if kind == "process" else "thread", **policy)
        given = {"task_id": kind, "item_policy": item_policy, "task_concurrency": 3, **(options or {})}
        if kind == "deferring":
            return Deferring.partial(work=work, takes=takes, **given).iterate(x=xs).output
        return task(awaiting if kind == "coroutine" else blocking, **given).iterate(x=xs)

    return {kind: make(kind) for kind in kinds}
