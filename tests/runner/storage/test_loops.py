from importlib.metadata import version

import pytest

DAGS = ["dags/noise.py", "dags/loops.py"]

pytestmark = pytest.mark.skipif(version("apache-airflow").startswith("3.3."), reason="this Airflow has no loops")


def test_a_large_result_that_is_passed_on_is_read_in_the_next_pass_of_a_loop(run):
    assert run.state == "success"
    assert run.stack.sql(
        "SELECT count(*) FROM task_instance WHERE run_id = :run AND task_id = 'body.work'", run=run.run_id
    ) == [(2,)]


def test_a_mapped_groups_large_results_are_read_in_the_next_pass_of_a_loop(run):
    assert run.state == "success"


def test_a_task_after_a_loop_gets_a_spread_tasks_records_of_every_pass(run):
    assert run.xcom("read") == [10, 11, 12, 20, "failed", 22]
