"""Limits, values and the brake on the real loop and threads, for tasks and for steps."""

import logging
import threading
import time
from collections import Counter

import pytest
from airflow.sdk import task, task_group
from airflow.sdk.execution_time import macros
from airflow.sdk.log import mask_secret

from taskiter_runner import ItemPolicy, Limit, source
from taskiter_runner.task import steering
from taskiter_runner.testing import run_task

PER_TENANT = Limit("5000/s", per="{tenant}")


@task
def same(x):
    return x


def states(run):
    return Counter(record.state for record in run.records())


def as_kind(kind, work, **policy):
    """Return what calls ``work(tenant)`` once for each item, whose one argument is ``tenant``."""

    def blocking(tenant):
        return work(tenant)

    async def awaiting(tenant):
        return work(tenant)

    def batched(tenant):
        return [work(each) for each in tenant]

    def for_each(x, tenant):
        return work(tenant)

    more = {"batches": {"batch_size": 1}, "timed": {"timeout": 60}}.get(kind, {})
    function = {"async": awaiting, "batches": batched, "step that iterates": for_each}.get(kind, blocking)
    limited = task(function, task_id="call", task_concurrency=2, item_policy=ItemPolicy(**more, **policy))

    @task_group(task_concurrency=30)
    def group(tenant):
        if kind == "step":
            return same(limited(same(tenant)))
        return same(limited.partial(tenant=tenant).iterate(x=[0]))

    return group if kind.startswith("step") else limited


KINDS = ["sync", "async", "timed", "batches", "step", "step that iterates"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_value_that_waits_keeps_no_other_waiting(kind):
    calls = []
    limited = as_kind(kind, calls.append, rate_limit=Limit("1/0.1s", per="{tenant}"))
    run = run_task(limited, {"tenant": ["slow"] * 4 + [*"abcdef"]})
    assert (run.state, states(run)) == ("success", {"success": 10})
    assert calls.index("f") < len(calls) - 1 and calls[-1] == "slow"


@pytest.mark.parametrize("kind", KINDS)
def test_the_brake_leaves_the_items_of_a_value_unfinished_and_fails_the_task(kind):
    calls = Counter()

    def work(tenant):
        calls[tenant] += 1
        if tenant == "bad":
            raise PermissionError("revoked")

    run = run_task(as_kind(kind, work, rate_limit=PER_TENANT, stop_after=5), {"tenant": ["bad"] * 60 + ["good"] * 20})
    assert 5 <= calls["bad"] <= 7
    assert states(run) == {"success": 20, "failed": calls["bad"], "unfinished": 60 - calls["bad"]}
    where = " at the step call" if kind.startswith("step") else ""
    assert f"5 items of 'bad' in a row failed{where}, so stop_after left {60 - calls['bad']} unfin" in str(run.error)


@pytest.mark.parametrize("kind", ["sync", "step", "step that iterates"])
def test_without_per_the_brake_stops_everything(kind):
    calls = []
    run = run_task(as_kind(kind, lambda tenant: calls.append(tenant) or 1 / 0, stop_after=5), {"tenant": range(200)})
    assert run.state == "failed" and 5 <= len(calls) <= 7
    assert states(run) == {"failed": len(calls), "unfinished": 200 - len(calls)}


def test_a_group_can_have_a_brake_for_whole_items():
    @task_group(task_concurrency=1, item_policy=ItemPolicy(stop_after=3))
    def group(x):
        return task(lambda x: 1 / x, task_id="invert")(same(x))

    assert states(run_task(group, {"x": [0, 0, 1, 0, 0, 0, 1, 1]})) == {"success": 1, "failed": 5, "unfinished": 2}


def test_tolerated_failures_do_not_excuse_items_that_the_brake_has_left():
    policy = ItemPolicy(stop_after=2, tolerated_failures="100%")
    invert = task(lambda x: 1 / x, task_id="invert", task_concurrency=1, item_policy=policy)
    assert [run_task(invert, {"x": xs}).state for xs in ([0, 0, 1], [1, 0, 0])] == ["failed", "success"]

    @task_group
    def group(xs):
        return invert.iterate(x=xs)

    run = run_task(group, {"xs": [[0, 0, 1]]})
    assert (run.state, states(run)) == ("failed", {"unfinished": 1})
    assert "2 items in a row failed at the step invert" in str(run.error)


def test_a_source_is_read_on_past_a_value_that_is_stopped_whose_name_is_masked():
    @source
    def rows():
        mask_secret("hunter2-token")
        yield from ["hunter2-token"] * 30 + ["good"] * 5

    run = run_task(
        as_kind("sync", lambda tenant: tenant == "good" or 1 / 0, rate_limit=PER_TENANT, stop_after=3),
        {"tenant": rows()},
    )
    assert states(run)["success"] == 5 and "3 items of '***' in a row failed" in str(run.error)


def test_fail_fast_lets_the_failure_of_an_item_stand_that_waits_for_its_retry():
    policy = {"rate_limit": PER_TENANT, "fail_fast": True, "retries": 1, "retry_delay": 600, "retry_on": KeyError}
    failing = as_kind("sync", lambda tenant: {}[tenant] if tenant else time.sleep(0.1) or 1 / 0, **policy)
    assert states(run_task(failing, {"tenant": [1, 0]})) == {"failed": 2}


def test_an_item_whose_value_cannot_be_made_fails_alone():
    run = run_task(as_kind("sync", len, rate_limit=Limit("99/s", per="{tenant[id]}")), {"tenant": [{}, {"id": 1}]})
    assert [record.state for record in run.records()] == ["failed", "success"]
    assert "the per '{tenant[id]}' of a Limit can't be made from this item" in run.records()[0].error


def test_the_batches_of_a_step_are_capped_by_cost_and_keep_to_one_value():
    batches = []
    limit = Limit("9999/s", cost=lambda chunk: sum(map(len, chunk)), per="{tenant}")

    @task(item_policy=ItemPolicy(batch_size=100, batch_cost=6, batch_wait=60, rate_limit=limit))
    def embed(chunk, tenant):
        batches.append((tenant, "".join(chunk)))
        return chunk

    @task_group(task_concurrency=4)
    def index(tenant, chunks):
        return embed.partial(tenant=tenant).iterate(chunk=chunks)

    rows = [{"tenant": tenant, "chunks": [tenant * 2] * 2} for tenant in "abab"]
    assert run_task(index, rows).result == [row["chunks"] for row in rows]
    assert sorted(batches) == [("a", "aa"), ("a", "aaaaaa"), ("b", "bb"), ("b", "bbbbbb")]


@pytest.mark.parametrize("steered", ["task", "step", "group"])
def test_a_template_widens_a_running_task_beyond_its_first_threads(steered, monkeypatch):
    monkeypatch.setattr(steering, "INTERVAL", 0.02)
    monkeypatch.setattr(macros, "width", "0", raising=False)
    together, template, started = threading.Barrier(40, timeout=30), "{{ macros.width }}", []
    meet = task(lambda x: started.append(x) or together.wait(), task_id="meet")
    meet = meet.override(task_concurrency=template) if steered != "group" else meet
    group = task_group(group_id="g", task_concurrency=template if steered == "group" else 40)(lambda x: meet(x))
    seen = []

    def watch(record):
        """Each line of the steering sets the next value."""
        if "task_concurrency of" in (line := record.getMessage()):
            seen.append((line.split(" ", 3)[3].partition(",")[0], len(started)))
            macros.width = "many" if len(seen) == 1 else "40"

    monkeypatch.setattr(steering.log, "handle", watch)
    monkeypatch.setattr(steering.log, "isEnabledFor", lambda level: level >= logging.INFO)
    assert run_task(meet if steered == "task" else group, {"x": range(40)}).state == "success"
    assert seen == [("is 0", 0), ("stays 0", 0), ("is now 40", 0)]


@pytest.mark.parametrize("limit", [None, Limit("999/s", per="{tenant}")])
def test_items_whose_retries_the_brake_calls_off_are_unfinished(limit):
    waiting = threading.Semaphore(0)
    retrying = {"retries": 1, "retry_delay": 2, "retry_on": ConnectionError}

    @task(task_concurrency=4, item_policy=ItemPolicy(stop_after=1, tolerated_failures=9, rate_limit=limit, **retrying))
    def get(x, tenant):
        if x == "bad":
            assert waiting.acquire(timeout=30) and waiting.acquire(timeout=30)
            raise KeyError(x)
        waiting.release()
        raise ConnectionError(x)

    run = run_task(get.partial(tenant="a"), {"x": ["flaky", "flaky", "bad"]})
    assert (run.state, states(run)) == ("failed", {"failed": 1, "unfinished": 2})


def test_a_batch_that_has_pushed_is_halved_if_the_rate_falls_before_its_retry(monkeypatch):
    monkeypatch.setattr(steering, "INTERVAL", 0.02)
    monkeypatch.setattr(macros, "rate", "100/s", raising=False)
    calls = []

    @task(item_policy=ItemPolicy(batch_size=4, retries=1, retry_delay=0.5, rate_limit="{{ macros.rate }}", cost=len))
    def send(x, ti):
        ti.xcom_push("id", 1)
        macros.rate = "3/0.1s"
        calls.append(x)
        return [ConnectionError() if each == 1 and len(calls) == 1 else each for each in x]

    assert run_task(send, {"x": range(4)}).result == [0, 1, 2, 3]
