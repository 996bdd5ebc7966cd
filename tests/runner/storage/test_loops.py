from importlib.metadata import version

import pytest

DAGS = ["dags/noise.py", "dags/loops.py"]

pytestmark = pytest.mark.skipif(version("apache-airflow").startswith("3.3."), reason="this Airflow has no loops")


def test_a_large_result_that_is_passed_on_is_read_in_the_next_pass_of_a_loop(run):
    assert run.state == "success"
    assert run.stack.sql(
        "SELECT count(*) FROM task_instance WHERE run_id = :run AND task_id = 'body.work'", run=run.run_id
    ) == [(2,)]
