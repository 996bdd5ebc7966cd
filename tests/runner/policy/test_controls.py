import re
from collections import Counter

import pytest

DAGS = ["dags/kit.py", "dags/clock.py", "dags/controls.py"]

every_kind = pytest.mark.parametrize("kind", ["sync", "coroutine", "deferring", "process"])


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


@every_kind
def test_a_forked_child_that_leaves_its_item_ends_and_neither_answers_nor_runs_another(runs, notes, kind):
    run = runs("forking")
    codes = [[7, 7], [None, 0], ["a message", 1], ["raises", 1], ["returns", 0]]
    assert run.xcom("seen")[kind] == {"values": [list(pair) for pair in enumerate(codes)], "failures": []}
    assert sorted(each["index"] for each in notes(run, kind, "start")) == [0, 1, 2, 3, 4]
    assert "FileNotFoundError" in run.log(kind)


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


def test_a_stop_ends_the_waits_for_a_retry_and_for_the_rate_limit(dags, notes):
    run = dags.trigger("stopped_while_waiting")
    for kind in ("sync", "coroutine"):
        dags.wait_until(lambda kind=kind: notes(run, kind, "start"))
        run.process(kind).terminate()
    assert run.wait().states == {"sync": "failed", "coroutine": "failed"}
    for kind in ("sync", "coroutine"):
        assert len(notes(run, kind, "start")) == 1
        assert "was told to stop" in run.log(kind)
