from importlib.metadata import version

import pytest

DAGS = ["dags/both_ways.py", "dags/loops.py"]

pytestmark = pytest.mark.skipif(version("apache-airflow").startswith("3.3."), reason="this Airflow has no loops")


def test_each_pass_of_a_loop_runs_resumes_and_is_read_on_its_own(same):
    seen = same("loops")
    passes = [["pass", [1, 11]], ["pass", [2, 22]]]
    assert seen.notes == [*passes, ["ran", 1, 0], ["ran", 1, 1], ["ran", 2, 0], ["ran", 2, 1]]
    assert seen.results == {
        **{way: [1, 11, 2, 22] for way in ("argument", "pulled", "awaited")},
        "two tasks": [0, 10, 1, 21, 1, 11, 2, 22],
    }
