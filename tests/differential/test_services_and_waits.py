import sys

import pytest

DAGS = [
    f"dags/{name}" for name in ("both_ways.py", "queries.py", "http_calls.py", "users.sql", "waits.py", "scripted.py")
]


@pytest.fixture(scope="module")
def dags(dags, users):
    """With the triggerer that .expand() needs."""
    command = [sys.executable, "-m", "airflow", "triggerer", "--skip-serve-logs"]
    triggerer = dags.spawn("triggerer", *command, env={"PYTHONPATH": str(dags.home / "dags")})
    yield dags
    triggerer.terminate()
    triggerer.wait()


def test_a_sql_file_is_rendered_for_each_item(same):
    assert same("queries").results == {"query": "[[('user 1', 0), ('user 2', 0)], [('user 1000', 1)]]"}


def test_http_calls_give_the_same_answers_plain_deferred_and_async(same):
    seen = same("requests")
    answers = "[[1, 'user 1', '0'], [2, 'user 2', '1']]"
    assert seen.results == {"plain": answers, "deferred": answers, "hooked": "['user 1', 'user 2']"}
    assert seen.notes == [["missing", 0, "execute"], ["missing", 0, "execute"], ["missing", 0, "failure"]]


def test_deferred_items_resume_end_time_out_and_fail_alike(same):
    seen = same("deferrals")
    assert seen.results == {"deferring": "[((['first', 1],), ['second', 1], True)]"}
    assert seen.notes == [[0, "TaskDeferralError"], [1, "TaskDeferralTimeout"]]
    assert seen.states["failed_by_trigger"] == "failed"


def test_a_trigger_that_ends_its_item_gives_the_result(runs):
    assert runs("ended_by_a_trigger").xcom("results") == {"ended": "['from the trigger']"}


def test_sensors_end_alike_in_every_mode(same):
    seen = same("sensors")
    assert seen.results == {"poking": "[1, 2]", "rescheduling": "[0, 1]"}
    assert seen.notes == [[0, "AirflowSensorTimeout"]]
    assert [seen.states[task] for task in ("timing_out", "soft", "deferring")] == ["failed", "skipped", "success"]
    assert seen.run.tries["timing_out"] == 1


def test_each_item_triggers_one_run(same, dags):
    seen = same("triggering")
    assert seen.results == {"run ids": ["-started-0", "-started-1"]}
    assert [seen.states[task] for task in ("again", "awaited", "deferred")] == ["skipped", "success", "failed"]
    started = dags.api("GET", "/dags/triggered/dagRuns", params={"run_id_pattern": seen.run.run_id})["dag_runs"]
    assert sorted(run["conf"]["n"] for run in started) == [1, 2, 3, 4]
