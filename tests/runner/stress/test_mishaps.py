import signal
import time

import pytest

from taskiter_conformance.proxy import Fault, Proxy, Response

DAGS = "dags/mishaps.py"


def test_an_item_gets_the_connection_that_it_set_for_itself(run):
    assert run.xcom("shown")["values"] == [["a"] * 3, ["b"] * 3]


def test_a_key_that_airflow_would_refuse_fails_its_own_item(run):
    failures = dict(run.xcom("shown")["failures"])
    assert list(failures) == [1, 2, 3, 4, 5]
    assert all("Airflow can't store the XCom key" in error for error in failures.values())
    assert "it has 513 characters, and the limit is 512" in failures[1]
    assert {"k" * 512, "a b/é"} <= set(run.xcom_keys("work"))


def test_a_lone_surrogate_in_an_error_loses_no_failure(run):
    log = run.log("work")
    assert [f"work[{x}] ({x}\ufffd) failed: " in log for x in range(3)] == [True] * 3
    assert "work[0] (0\ufffd): own line" in log
    assert "OSError: a\\udc80b" in log
    assert "ItemsFailed: 3 of 3 items failed" in log


def test_a_child_is_not_held_up_by_what_other_threads_held_at_its_fork(run):
    assert run.xcom("shown")["values"] == [0] * 8
    log = run.log("work")
    assert [log.count(line) for line in ("the child printed", "the child logged", ": parent")] == [8, 8, 8]


def test_sigterm_ends_an_items_child_however_young(run):
    assert run.xcom("shown")["values"] == [[-signal.SIGTERM, [x]] for x in range(6)]


def test_a_segfault_ends_the_task(run):
    assert run.states == {"work": "failed"}
    assert "Segmentation fault" in run.log("work")
    assert "lets that item fail alone:\n  work[5]" in run.log("work")


def test_a_hard_death_names_the_items_that_were_running(run):
    (heading, *names), *others = (
        record["event"].split("\n  ") for record in run.log_records("work") if "process died" in record["event"]
    )
    assert 'run_in="process"' in heading
    assert (sorted(names), others) == ([f"work[{x}] (x={x})" for x in (150, 151, 152)], [])


@pytest.mark.parametrize(("task", "most"), [("function", 50), ("operator", 50), ("callbacks", 200)])
def test_a_failed_item_holds_on_to_nothing(run, task, most):
    # Half of the errors hold their payload themselves, and the first 100 failed operators wait for their callbacks.
    assert run.xcom(task)["values"][0] < most
    assert len(run.xcom(task)["failures"]) == 999


def test_an_item_in_a_mapped_group_is_named_with_its_instance(run):
    log = run.log("group.work[1]")
    assert "group.work[1][1] failed: ZeroDivisionError" in log
    assert "1 of 2 items failed:\n  group.work[1][1]: ZeroDivisionError" in log


def test_a_run_whose_request_was_repeated_counts_as_triggered_and_one_that_was_there_does_not(dags):
    dags.trigger("triggered", dag_run_id="old")
    run = dags.trigger("triggering", held=True)
    with Proxy(dags.url) as proxy:
        lost = proxy.add(Fault("POST */dag-runs/triggered/new", drop="reply", times=1))
        run.execute("work", api_url=proxy.url).wait()
    assert lost.matched == 2
    failures = run.xcom("work", "taskiter.report")["failures"]
    assert sorted(each["message"] for each in failures) == [
        f"the run {run_id} of triggered exists already" for run_id in ("old", "twice")
    ]


def test_retry_on_and_retry_after_see_the_error_that_a_providers_trigger_turned_into_text(dags):
    answers = [Response(429, headers={"Retry-After": "1"}), Response(200, b"served")]
    times = []
    with Proxy(dags.url) as service:
        service.add(Fault(answer=lambda _: times.append(time.monotonic()) or answers.pop(0)))
        dags.set_connection("refusing", "http", host=service.url)
        run = dags.trigger("refused_once").wait()
    assert run.xcom("shown") == {"values": ["served"], "failures": []}
    assert times[1] - times[0] >= 1


def test_a_callbacks_push_is_kept_for_the_retry_or_is_an_error_in_the_log(run):
    assert run.xcom("notes") == [[1, 2]] * 3
    (error,) = (each for each in run.log_records("spread__shares[0]") if each["event"].startswith("What a callback of"))
    assert (error["level"], "only when it succeeds" in error["event"]) == ("error", True)
