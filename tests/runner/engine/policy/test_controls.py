import re
from collections import Counter

import pytest

from taskiter_conformance.stack import in_dag_file

DAGS = ["dags/kit.py", "dags/clock.py"]

every_kind = pytest.mark.parametrize("kind", ["sync", "coroutine", "deferring", "process"])


if in_dag_file("controls.py"):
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

    retried()


@every_kind
def test_only_the_errors_of_retry_on_are_retried_and_in_the_same_try(runs, notes, kind):
    run = runs("retried")
    assert (run.states[kind], run.tries[kind]) == ("success", 1)
    assert Counter(each["index"] for each in notes(run, kind, "start")) == {0: 3, 1: 3, 2: 1, 3: 1, 4: 1, 5: 1}


@every_kind
def test_the_wait_before_a_retry_doubles(runs, notes, kind):
    first, second, third = (each["at"] for each in notes(runs("retried"), kind, "start") if each["index"] == 1)
    assert second - first >= 0.1
    assert third - second >= 0.2


@every_kind
def test_a_retry_is_logged_with_the_items_label(runs, kind):
    line = f"{kind}[1] (x=broken): Attempt 2 of 3 failed, and another will follow: ConnectionError: attempt 2"
    assert line in runs("retried").log(kind).splitlines()


@every_kind
def test_tolerated_failures_are_left_out_and_listed(runs, kind):
    assert runs("retried").xcom("seen")[kind] == {
        "values": [[0, "twice flaky"], [5, "fine"]],
        "failures": [
            [1, "x=broken", "ConnectionError: attempt 3"],
            [2, "x=wrong", "ValueError: not a number"],
            [3, "x=final", "AirflowFailException: for good"],
        ],
    }


if in_dag_file("controls.py"):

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

    forking()


@every_kind
def test_a_forked_child_that_leaves_its_item_ends_and_neither_answers_nor_runs_another(runs, notes, kind):
    run = runs("forking")
    codes = [[7, 7], [None, 0], ["a message", 1], ["raises", 1], ["returns", 0]]
    assert run.xcom("seen")[kind] == {"values": [list(pair) for pair in enumerate(codes)], "failures": []}
    assert sorted(each["index"] for each in notes(run, kind, "start")) == [0, 1, 2, 3, 4]
    assert "FileNotFoundError" in run.log(kind)


if in_dag_file("controls.py"):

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

    paced()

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

    paused()

    @dag
    def failing_fast():
        def work(x):
            if x in (1, 3) and get_current_context()["ti"].try_number == 1:
                raise ValueError(x)
            return x

        options = {"task_concurrency": 1, "retries": 1, "map_index_template": "number {{ ti.index }}"}
        seen(every_kind(work, range(6), tolerated_failures=1, fail_fast=True, options=options))

    failing_fast()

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

    refused_trigger()

    @dag
    def failing_fast_among_retries():
        def work(x):
            while x == "final" and "broken" not in {each["x"] for each in noted("failing")}:
                time.sleep(0.01)
            note("failing", x=x)
            return misbehave(x)

        every_kind(work, ["broken", "final"], kinds=["sync"], retries=1, retry_delay=200, fail_fast=True)

    failing_fast_among_retries()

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

    timed_out()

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

    too_many_abandoned_threads_fail_the_task()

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

    waiting_for_a_retry_holds_no_thread()


def test_waiting_for_a_retry_holds_no_thread(runs, notes):
    run = runs("waiting_for_a_retry_holds_no_thread")
    assert run.states == {"work": "success"}
    assert [each["starts"] for each in notes(run, "work", "alone")] == [50]
    assert len(notes(run, "work", "start")) == 99


@every_kind
def test_retries_count_towards_the_rate_limit(runs, notes, kind):
    run = runs("paced")
    starts = [each["at"] for each in notes(run, kind, "start")]
    assert (run.states[kind], len(starts)) == ("success", 9)
    # However late a start is noted, all six retries follow the first note. The exact windows are in test_admission.py.
    assert starts[-1] - starts[0] >= 5 * 0.25


@every_kind
def test_retry_after_behind_a_hooks_error_pauses_all_starts(runs, notes, kind):
    run = runs("paused")
    ((refused,), (_, _, *later)) = notes(run, kind, "refused"), notes(run, kind, "start")
    assert "Retry-After" in run.log(kind)
    assert sorted(each["index"] for each in later) == [0, 2, 3]
    assert later[0]["at"] - refused["at"] >= 1


def test_a_triggers_error_counts_for_retry_on_and_retry_after(runs, notes):
    run = runs("refused_trigger")
    ((refused,), (_, again)) = notes(run, "work", "refused"), notes(run, "work", "start")
    assert run.states == {"work": "success"}
    assert again["at"] - refused["at"] >= 1


def test_fail_fast_calls_off_a_retry_and_reports_the_items_own_error(runs, notes):
    run = runs("failing_fast_among_retries")
    assert len(notes(run, "sync", "start")) == 2
    assert "2 of 2 items failed:\n  sync[0]: ConnectionError: attempt 1" in run.log("sync")


@every_kind
def test_fail_fast_starts_nothing_more_and_the_next_try_resumes(runs, notes, kind):
    run = runs("failing_fast")
    starts = [(each["try"], each["index"]) for each in notes(run, kind, "start")]
    assert starts == [(1, 0), (1, 1), (1, 2), (1, 3), (2, 1), (2, 3), (2, 4), (2, 5)]
    assert run.xcom("seen")[kind] == {"values": [[x, x] for x in range(6)], "failures": []}


@every_kind
def test_the_tasks_error_names_items_by_map_index_template(runs, kind):
    log = runs("failing_fast").log(kind, 1)
    assert "2 of 6 items failed, and 1 may; fail_fast left 2 unstarted" in log
    assert f"{kind}[3] (number 3): ValueError: 3" in log


@every_kind
def test_the_timeout_is_per_attempt(runs, kind):
    error = (
        f"TimeoutError: {kind}[1] (always) timed out after 600 s; raise ItemPolicy.timeout or lower task_concurrency"
    )
    assert runs("timed_out").xcom("seen")[kind] == {
        "values": [[0, "once"], [2, "never"]],
        "failures": [[1, "always", error]],
    }


@pytest.mark.parametrize(("kind", "sign"), [("coroutine", "cancelled"), ("deferring", "trigger killed")])
def test_a_timeout_cancels_a_coroutine(runs, notes, kind, sign):
    assert sorted(each["index"] for each in notes(runs("timed_out"), kind, sign)) == [0, 1, 1]


def test_a_timed_out_thread_gets_on_kill_and_its_late_result_is_ignored(runs, notes):
    run = runs("timed_out")
    for what in ("on_kill", "late"):
        assert sorted(each["index"] for each in notes(run, "blocked", what)) == [0, 1]
    assert run.xcom("seen")["blocked"]["values"] == [[0, "second"], [1, "second"]]
    assert "late" not in run.xcom_keys("blocked")


@pytest.mark.parametrize("task", ["sync", "offloading"])
def test_too_many_abandoned_threads_fail_the_task(runs, notes, task):
    run = runs("too_many_abandoned_threads_fail_the_task")
    assert run.states[task] == "failed"
    busy = re.search(r"(\d+) threads are still busy with items that timed out, and the limit is 32", run.log(task))
    assert int(busy[1]) > 32
    assert len(notes(run, task, "start")) <= 32 + 20


if in_dag_file("controls.py"):

    @dag(tags=["steered"])
    def stopped_while_waiting():
        every_kind(
            misbehave, ["broken", "fine"], kinds=["sync", "coroutine"], retries=1, retry_delay=200, rate_limit="1/h"
        )

    stopped_while_waiting()


def test_a_stop_ends_the_waits_for_a_retry_and_for_the_rate_limit(dags, notes):
    run = dags.trigger("stopped_while_waiting")
    for kind in ("sync", "coroutine"):
        dags.wait_until(lambda kind=kind: notes(run, kind, "start"))
        run.process(kind).terminate()
    assert run.wait().states == {"sync": "failed", "coroutine": "failed"}
    for kind in ("sync", "coroutine"):
        assert len(notes(run, kind, "start")) == 1
        assert "was told to stop" in run.log(kind)
