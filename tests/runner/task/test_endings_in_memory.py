"""Rare orders of events at the end of a try, each forced in the test's own process."""

import threading

import pytest
from airflow.sdk import task
from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import ItemPolicy, resource, source
from taskiter_runner.storage import finals
from taskiter_runner.storage.checkpoints.checkpoint import Checkpoint
from taskiter_runner.storage.results.reader import PartReader
from taskiter_runner.task.publisher import Publisher
from taskiter_runner.task.saver import Saver
from taskiter_runner.testing import run_task


@source
def then_skips():
    yield from (1, 2)
    raise AirflowSkipException


def test_a_shared_value_that_changes_after_the_last_checkpoint_fails_the_task(monkeypatch):
    seen, saved, save, publish = [], threading.Event(), Saver.save, Publisher.publish

    def publish_after_a_change(*args, **kwargs):
        saved.wait()
        seen[0].append("late")
        return publish(*args, **kwargs)

    monkeypatch.setenv("AIRFLOW__TASKITER__CHECKPOINT_SECONDS", "3600")
    monkeypatch.setattr(Saver, "save", lambda saver: (save(saver), saved.set())[0])
    monkeypatch.setattr(Publisher, "publish", publish_after_a_change)
    work = task(lambda x, table: seen.append(table), task_id="work").partial(table=list(range(100_000)))
    ran = run_task(work, {"x": [1, 2]})
    assert ran.state == "failed" and "table" in str(ran.error)


def test_the_account_of_a_source_that_skips_has_what_its_items_pushed(monkeypatch):
    publishers, publish = [], Publisher.publish
    monkeypatch.setattr(Publisher, "publish", lambda self, *a, **k: publishers.append(self) or publish(self, *a, **k))
    ran = run_task(task(lambda x: {"double": 2 * x}, task_id="work", multiple_outputs=True), {"x": then_skips()})
    assert ran.state == "skipped"
    assert list(PartReader(publishers[0].pushed["double"], None, "values").texts()) == [(0, "2"), (1, "4")]


def test_a_source_that_skips_hides_no_failure():
    ran = run_task(task(lambda x: 1 / (x - 2), task_id="work"), {"x": then_skips()})
    assert (ran.state, type(ran.error.__cause__)) == ("failed", ZeroDivisionError)


def test_a_resource_that_is_being_opened_when_the_task_fails_is_closed_before_its_own():
    events, both = [], threading.Barrier(2)

    @resource
    def pool():
        yield
        events.append("pool closed")

    @resource(per="thread")
    def connection(pool):
        if both.wait():
            raise ConnectionError("too many connections")
        try:
            threading.Event().wait(0.5)
            yield
        finally:
            events.append("connection closed")

    work = task(lambda x, db: x, task_id="work", task_concurrency=2).partial(db=connection(pool()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIRFLOW__TASKITER__KILL_GRACE_SECONDS", "60")
        assert type(run_task(work, {"x": [1, 2]}).error) is ConnectionError
    assert events == ["connection closed", "pool closed"]


def test_a_callback_fires_even_if_only_the_very_last_checkpoint_stores_its_item(monkeypatch):
    fired, refusals, first_has_fired, save = [], [], threading.Event(), Checkpoint.save

    def callback(context):
        context["ti"].xcom_push("seen", True)
        fired.append(context["ti"].index)
        first_has_fired.set()

    def refuse_until_the_items_have_ended(checkpoint, up_to):
        if first_has_fired.is_set() and not refusals:
            refusals.extend([True] * (threading.current_thread().name == "taskiter-run"))
            raise ConnectionError("the API is down")
        save(checkpoint, up_to)

    @task(task_concurrency=1, on_success_callback=callback)
    def work(x):
        return x == 0 or first_has_fired.wait() / (2 - x)

    monkeypatch.setenv("AIRFLOW__TASKITER__CHECKPOINT_SECONDS", "0.05")
    monkeypatch.setattr(Checkpoint, "save", refuse_until_the_items_have_ended)
    assert (run_task(work, {"x": [0, 1, 2]}).state, refusals, fired) == ("failed", [True], [0, 1])


def test_the_account_is_stored_while_items_run_even_if_there_are_always_pages_to_pack(monkeypatch):
    is_stored, store = threading.Event(), Publisher._store
    monkeypatch.setenv("AIRFLOW__TASKITER__CHECKPOINT_SECONDS", "0.05")
    monkeypatch.setattr("taskiter_runner.task.publisher._BYTES_WORTH_A_LOOK", 0)
    monkeypatch.setattr(Publisher, "_store", lambda *args: (store(*args), is_stored.set())[0])
    assert list(run_task(task(lambda x: is_stored.wait(60), task_id="work"), {"x": [1]}).result) == [True]


@pytest.mark.parametrize(("first_bad", "state"), [(0, "failed"), (1500, "success")])
def test_fail_fast_judges_a_source_by_the_items_that_have_ended(first_bad, state):
    @source
    def numbers():
        yield from range(2500)

    @task(task_concurrency=1, item_policy=ItemPolicy(fail_fast=True, tolerated_failures="90%"))
    def work(x):
        assert not first_bad <= x < first_bad + 600

    ran = run_task(work, {"x": numbers()})
    assert (ran.state, len(ran.records("failed"))) == (state, 500 if state == "failed" else 600)
    assert state == "success" or "fail_fast left" in str(ran.error)


def test_a_key_for_each_item_costs_no_xcom_for_each(monkeypatch):
    keys, push = [], finals.push
    monkeypatch.setattr(finals, "push", lambda ti, key, *rest: keys.append(key) or push(ti, key, *rest))
    ran = run_task(task(lambda x: {f"of {x}": x}, task_id="work", multiple_outputs=True), {"x": range(3000)})
    assert (len(ran.result), keys) == (3000, ["taskiter.keys", "return_value"])
