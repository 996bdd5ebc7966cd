from importlib.metadata import version

import pytest

from taskiter_conformance.stack import in_dag_file

DAGS = "dags/both_ways.py"

pytestmark = pytest.mark.skipif(version("apache-airflow").startswith("3.3."), reason="this Airflow has no loops")


if in_dag_file():
    # Dags with a loop.

    import asyncio

    from airflow.sdk import task, task_group
    from both_ways import both_ways, note

    @both_ways()
    def loops(over):
        outputs = []

        @task(retries=1)
        def grow(x, ti, *, loop):
            if (loop.index, x, ti.try_number) == (2, 1, 1):
                raise ValueError("once")
            note("ran", loop.index, x)
            return 10 * x + (loop.previous[x] if loop.index > 1 else 0)

        @task
        def add_one(value):
            return value + 1

        @task_group
        def body():
            outputs.append(over(add_one, value=over(grow, x=[0, 1])))

        def is_enough(loop):
            note("pass", list(loop.result))
            return loop.index == 2

        @task(multiple_outputs=False)
        def results(values, ti):
            return {
                "argument": list(values),
                "pulled": list(ti.xcom_pull("body.add_one")),
                "awaited": list(asyncio.run(ti.axcom_pull("body.add_one"))),
                "two tasks": ti.xcom_pull(["body.grow", "body.add_one"]),
            }

        body.loop(max_iterations=3, until=is_enough)
        results(outputs[0])


def test_each_pass_of_a_loop_runs_resumes_and_is_read_on_its_own(same):
    seen = same("loops")
    passes = [["pass", [1, 11]], ["pass", [2, 22]]]
    assert seen.notes == [*passes, ["ran", 1, 0], ["ran", 1, 1], ["ran", 2, 0], ["ran", 2, 1]]
    assert seen.results == {
        **{way: [1, 11, 2, 22] for way in ("argument", "pulled", "awaited")},
        "two tasks": [0, 10, 1, 21, 1, 11, 2, 22],
    }
