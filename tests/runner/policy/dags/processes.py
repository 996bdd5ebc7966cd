import asyncio
import ctypes
import itertools
import logging
import os
import subprocess
import threading
import time

from airflow.sdk import Asset, BaseOperator, Variable, dag, get_current_context, get_parsing_context, task
from airflow.sdk.definitions.retry_policy import RetryDecision, RetryPolicy
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
from airflow.sdk.log import mask_secret
from clock import LONG, skip_ahead, skip_ahead_and_hold_the_gil
from kit import Deferring, attempt, note, noted, seen

from taskiter_runner import ItemPolicy

MADE = Asset("made_in_a_process")


def in_processes(width=2, **policy):
    return {"task_concurrency": width, "item_policy": ItemPolicy(run_in="process", **policy)}


class Greet(BaseOperator):
    template_fields = ("greeting",)

    def __init__(self, *, greeting, name, **kwargs):
        super().__init__(**kwargs)
        self.greeting, self.name = greeting, name

    def execute(self, context):
        self.log.info("greeting %s", self.name * 100_000)
        return f"{self.greeting} {self.name}"


class Stuck(BaseOperator):
    """An item that is not "quick" starts a program in a session of its own, and never ends."""

    def __init__(self, *, x, **kwargs):
        super().__init__(**kwargs)
        self.x, self.child = x, None

    def execute(self, context):
        note("start")
        if self.x == "quick" or attempt() > 1:
            return self.x
        self.child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        note("stuck", child=self.child.pid)
        if self.x == "holds the GIL":
            skip_ahead_and_hold_the_gil()
        if self.x == "times out":
            skip_ahead()
        threading.Event().wait()

    def on_kill(self):
        note("on_kill", child=self.child.pid, variable=Variable.get("absent", default="answered"))


@dag(params={"unit": "kg"})
def items_in_processes_have_their_context():
    def succeeded(context):
        note("callback", x=context["x"], pushed=context["ti"].xcom_pull(key="half"))

    @task(outlets=[MADE], on_success_callback=succeeded, **in_processes(label="x={x}"))
    def work(x, lock, ti=None, params=None, outlet_events=None, task_state_store=None):
        note("start")
        while len({each["pid"] for each in noted("start")}) < 2:
            time.sleep(0.01)
        print("printed", end="")
        logging.getLogger(__name__).warning("logged")
        ti.xcom_push("half", x / 2)
        outlet_events[MADE].extra = {"x": x}
        task_state_store.set("mine", x)
        with lock:
            return [ti.index, params["unit"], task_state_store.get("mine"), Variable.get("absent", default="asked")]

    @task(**in_processes(1))
    async def awaited(x):
        await asyncio.sleep(0)
        return [get_current_context()["ti"].index, os.getpid(), id(asyncio.get_running_loop())]

    worked = work.partial(lock=threading.Lock()).iterate(x=[2, 4, 6])
    greet = Greet.partial(task_id="greet", greeting="{{ ti.index }} {{ params.unit }}", **in_processes(4))
    deferring = Deferring.partial(task_id="deferring", work=lambda x: os.getpid(), takes=lambda x: 0, **in_processes())
    seen(
        {
            "work": worked,
            "half": worked["half"],
            "awaited": awaited.iterate(x=[0, 1]),
            "greet": greet.iterate(name=list("abcdefgh")).output,
            "deferring": deferring.iterate(x=[0]).output,
        }
    )


@dag
def a_variable_that_one_process_writes_is_seen_by_the_next_item_of_another():
    @task(**in_processes())
    def work(x, run_id=None):
        def after(what):
            while not noted(what):
                time.sleep(0.01)

        if x == "reads":
            Variable.get(run_id, default=None)
            note("read")
            after("written")
        elif x == "writes":
            after("read")
            Variable.set(run_id, "new")
            note("written")
            after("read again")
        else:
            note("read again", value=Variable.get(run_id, default=None))

    work.iterate(x=["reads", "writes", "reads again"])


@dag
def failures_in_processes():
    class Flaky(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")

    @task(
        map_index_template="{{ mine }}", **in_processes(tolerated_failures=9, retries=1, retry_delay=0, retry_on=Flaky)
    )
    def work(x):
        note("start")
        get_current_context()["mine"] = f"is {x}"
        if x == "segfault":
            ctypes.string_at(0)
        if x == "exit":
            if (child := os.fork()) == 0:  # It holds the worker's connections open.
                time.sleep(600)
            note("forked", child=child)
            os._exit(7)
        if x == "skip":
            raise AirflowSkipException
        if x == "flaky" and attempt() == 1:
            raise Flaky(code=1)
        if x == "secret":
            mask_secret(secret := "-".join(["hunter", "two.three"]))
            raise ValueError(f"the password is {secret}")
        return x

    seen({"work": work.iterate(x=["a", "segfault", "exit", "skip", "flaky", "secret", threading.Lock(), "z"])})


class Noting(RetryPolicy):
    def evaluate(self, exception, **_):
        note("policy", error=repr(exception))
        return RetryDecision.default()


@dag
def an_error_from_a_process_keeps_its_meaning():
    def failed(context):
        note("callback", error=repr(context["exception"]), cause=repr(context["exception"].__cause__))

    @task(retries=1, retry_policy=Noting(), on_failure_callback=failed, **in_processes(retries=3))
    def work(x):
        note("start")
        raise AirflowFailException("for good") from KeyError(x)

    work.iterate(x=["k"])


@dag
def a_timeout_kills_the_process_and_its_children():
    stuck = Stuck.partial(task_id="work", **in_processes(1, timeout=LONG, retries=1, retry_delay=0))
    seen({"work": stuck.iterate(x=["times out", "holds the GIL", "quick"]).output})


def as_each_worker_starts(dag_id, action):
    if get_parsing_context().dag_id == dag_id:
        depth = itertools.count(1)  # The task forks the fork server, and that forks the workers.
        os.register_at_fork(after_in_child=lambda: next(depth) == 2 and action())


@dag
def an_attempt_begins_only_once_its_worker_is_up():
    as_each_worker_starts("an_attempt_begins_only_once_its_worker_is_up", skip_ahead)
    seen({"work": task(lambda x: x, task_id="work", **in_processes(1, timeout=LONG)).iterate(x=["a", "b"])})


@dag
def a_worker_that_dies_as_it_starts_fails_its_item_only():
    as_each_worker_starts("a_worker_that_dies_as_it_starts_fails_its_item_only", lambda: os._exit(7))
    seen({"work": task(lambda x: x, task_id="work", **in_processes(tolerated_failures=2)).iterate(x=["a", "b"])})


@dag
def a_shared_value_that_a_process_changes_fails_the_task():
    @task(**in_processes(1))
    def work(x, table):
        if x == 2:
            table.append(x)

    work.partial(table=list(range(100_000))).iterate(x=range(3))


@dag(tags=["steered"])
def stopped_processes():
    Stuck.partial(task_id="work", retries=1, **in_processes()).iterate(x=["quick", "blocked", "blocked", "quick"])


@dag(tags=["steered"])
def stopped_deferral():
    Deferring.partial(task_id="work", work=str, takes=lambda x: 600, **in_processes()).iterate(x=[0])


items_in_processes_have_their_context()
a_variable_that_one_process_writes_is_seen_by_the_next_item_of_another()
failures_in_processes()
an_error_from_a_process_keeps_its_meaning()
a_timeout_kills_the_process_and_its_children()
an_attempt_begins_only_once_its_worker_is_up()
a_worker_that_dies_as_it_starts_fails_its_item_only()
a_shared_value_that_a_process_changes_fails_the_task()
stopped_processes()
stopped_deferral()
