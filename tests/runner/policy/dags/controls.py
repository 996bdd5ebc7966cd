import asyncio
import os
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta

import httpx
from airflow.sdk import BaseOperator, dag, get_current_context, task
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowSkipException, AirflowTaskTimeout
from airflow.triggers.base import TriggerEvent
from clock import LONG, skip_ahead
from kit import UNTIL_ITS_TIMEOUT, Deferring, Sleep, attempt, every_kind, note, noted, seen

from taskiter_runner import ItemPolicy


def misbehave(x):
    if x == "twice flaky" and attempt() < 3:
        raise ConnectionError("not yet")
    if x == "broken":
        raise ConnectionError(f"attempt {attempt()}")
    if x == "wrong":
        raise ValueError("not a number")
    if x == "final":
        raise AirflowFailException("for good") from ConnectionError()
    if x == "skipped":
        raise AirflowSkipException from ConnectionError()
    return x


@dag
def retried():
    xs = ["twice flaky", "broken", "wrong", "final", "skipped", "fine"]
    policy = {"retries": 2, "retry_delay": timedelta(milliseconds=100), "retry_on": [ConnectionError]}
    seen(every_kind(misbehave, xs, **policy, tolerated_failures="50%", label="x={x}"))


def fork_and_let_the_child_out(x):
    if (child := os.fork()) == 0:
        if x == "raises":
            os.execv("/no/such/program", ["program"])
        return "the child's" if x == "returns" else sys.exit(x)
    return [x, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]


@dag
def forking():
    seen(
        every_kind(
            fork_and_let_the_child_out, [7, None, "a message", "raises", "returns"], options={"task_concurrency": 1}
        )
    )


def refuse():
    note("refused")
    response = httpx.Response(429, headers={"Retry-After": "1"}, request=httpx.Request("GET", "http://api"))
    try:
        response.raise_for_status()
    except httpx.HTTPStatusError as error:
        raise AirflowException("429:Too Many Requests") from error


@dag
def paced():
    def work(x):
        if attempt() < 3:
            raise ConnectionError

    every_kind(work, range(3), retries=2, retry_delay=0, rate_limit="1/250ms")


@dag
def paused():
    """Items 0 and 1 hold both slots until the task has seen the refusal, so every other start comes after that."""

    def work(x):
        while (x == 0 and not noted("start", 1)) or (x == 1 and not noted("seen")):
            time.sleep(0.01)
        if x == 0 and attempt() == 1:
            refuse()

    policy = {"retries": 1, "retry_delay": 0, "retry_on": lambda error: note("seen") or True}

    @task(task_concurrency=2, item_policy=ItemPolicy(**policy))
    async def coroutine(x):
        note("start")
        await asyncio.to_thread(work, x)

    coroutine.iterate(x=range(4))
    every_kind(work, range(4), kinds=["sync", "deferring", "process"], options={"task_concurrency": 2}, **policy)


@dag
def failing_fast():
    def work(x):
        if x in (1, 3) and get_current_context()["ti"].try_number == 1:
            raise ValueError(x)
        return x

    options = {"task_concurrency": 1, "retries": 1, "map_index_template": "number {{ ti.index }}"}
    seen(every_kind(work, range(6), tolerated_failures=1, fail_fast=True, options=options))


class Refused(Sleep):
    def serialize(self):
        return "controls.Refused", {"seconds": 0}

    async def run(self):
        if attempt() == 1:
            refuse()
        yield TriggerEvent("served")


class Asking(Deferring):
    def execute(self, context):
        note("start")
        self.defer(trigger=Refused(0), method_name="finish")


@dag
def refused_trigger():
    policy = ItemPolicy(retries=1, retry_delay=0, retry_on=httpx.HTTPStatusError)
    Asking.partial(task_id="work", work=str, takes=None, item_policy=policy).iterate(x=[0])


@dag
def failing_fast_among_retries():
    def work(x):
        while x == "final" and "broken" not in {each["x"] for each in noted("failing")}:
            time.sleep(0.01)
        note("failing", x=x)
        return misbehave(x)

    every_kind(work, ["broken", "final"], kinds=["sync"], retries=1, retry_delay=200, fail_fast=True)


class Blocked(BaseOperator):
    def __init__(self, *, x, **kwargs):
        super().__init__(**kwargs)
        self.x, self.released = x, False

    def execute(self, context):
        note("start")
        if attempt() > 1:
            while self.x == "ignores on_kill" and not noted("late", 1):
                time.sleep(0.01)
            return "second"
        skip_ahead()
        while True:
            with suppress(AirflowTaskTimeout):
                if self.released if self.x == "heeds on_kill" else attempt() > 1:
                    break
                time.sleep(0.01)
        context["ti"].xcom_push("late", True)
        note("late")
        return "late"

    def on_kill(self):
        note("on_kill")
        self.released = True


@dag
def timed_out():
    def takes(x):
        return UNTIL_ITS_TIMEOUT if x == "always" or (x == "once" and attempt() == 1) else 0

    policy = {"timeout": LONG, "retries": 1, "retry_delay": 0, "tolerated_failures": 1, "label": "{x}"}
    blocked = Blocked.partial(task_id="blocked", task_concurrency=1, item_policy=ItemPolicy(**policy))
    results = every_kind(str, ["once", "always", "never"], takes=takes, options={"task_concurrency": 1}, **policy)
    seen({**results, "blocked": blocked.iterate(x=["heeds on_kill", "ignores on_kill"]).output})


@dag
def too_many_abandoned_threads_fail_the_task():
    options = {"task_concurrency": 20}

    @task(**options, item_policy=ItemPolicy(timeout=0.3, tolerated_failures=500))
    async def offloading(x):
        await asyncio.to_thread(lambda: note("start") or time.sleep(600))

    offloading.iterate(x=range(500))
    every_kind(
        str, range(500), takes=lambda x: 600, kinds=["sync"], timeout=0.3, tolerated_failures=500, options=options
    )


@dag
def waiting_for_a_retry_holds_no_thread():
    everyone = threading.Barrier(50)

    @task(task_concurrency=50, item_policy=ItemPolicy(retries=1, retry_delay=LONG))
    def work(x):
        note("start")
        if attempt() > 1:
            return
        everyone.wait()
        if x:
            raise ConnectionError
        while sum(each.name == "taskiter-item" for each in threading.enumerate()) > 1:
            time.sleep(0.05)
        note("alone", starts=len(noted("start")))
        skip_ahead()

    work.iterate(x=range(50))


@dag(tags=["steered"])
def stopped_while_waiting():
    every_kind(misbehave, ["broken", "fine"], kinds=["sync", "coroutine"], retries=1, retry_delay=200, rate_limit="1/h")


retried()
forking()
paced()
paused()
failing_fast()
refused_trigger()
failing_fast_among_retries()
timed_out()
too_many_abandoned_threads_fail_the_task()
waiting_for_a_retry_holds_no_thread()
stopped_while_waiting()
