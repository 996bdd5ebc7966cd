"""The stack has no triggerer."""

import pytest

DAGS = "dags/deferring.py"


@pytest.fixture(scope="module")
def dags(dags):
    dags.set_connection("dag_folder", "fs", extra={"path": str(dags.home / "dags")})
    return dags


def test_a_kill_cleans_up_the_triggers_and_the_retry_resumes(dags):
    run = dags.trigger("killed_while_deferred")
    notes = dags.home / run.run_id

    def noted(try_number, event):
        lines = map(str.split, notes.read_text().splitlines() if notes.exists() else [])
        return sorted(int(n) for *what, n in lines if what == [str(try_number), event])

    dags.wait_until(lambda: len(noted(1, "run")) == 6)
    run.process("wait").terminate()
    assert run.wait().xcom("listed") == list(range(8))
    assert noted(1, "on_kill") == [3, 4, 5]
    assert noted(1, "alert") == [-1]
    assert noted(1, "cleanup") == noted(1, "run") == [0, 1, 2, 3, 4, 5]
    assert noted(2, "cleanup") == noted(2, "run") == [3, 4, 5, 6, 7]


def test_a_thousand_waiting_items_take_few_threads(run):
    counts, threads = zip(*run.xcom("most"), strict=True)
    assert counts == (1000, 1000, 1000)
    assert max(threads) < 50, threads


def test_items_start_from_a_trigger_with_rendered_arguments(run):
    assert run.xcom("listed") == ["2000-01-01T00:00:00+00:00", "2001-02-02T00:00:00+00:00"]
    assert run.states["file"] == "success"


def test_item_retries_see_the_error_of_a_trigger(run):
    assert run.states == {"wait": "success"}
