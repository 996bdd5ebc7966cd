from importlib.metadata import version

import pytest

from taskiter_conformance.stack import in_dag_file

DAGS = "dags/noise.py"

pytestmark = pytest.mark.skipif(version("apache-airflow").startswith("3.3."), reason="this Airflow has no loops")


if in_dag_file():
    from airflow.sdk import dag, task, task_group
    from noise import noise

    from taskiter_runner import ItemPolicy, records

    @dag
    def a_large_result_that_is_passed_on_is_read_in_the_next_pass_of_a_loop():
        @task
        def work(x, *, loop):
            if loop.index == 2:
                assert list(loop.previous) == [noise(each, 200_000) for each in range(2)]
            return noise(x, 200_000)

        @task
        def forward(result):
            return result

        @task_group
        def body():
            forward(work.iterate(x=range(2)))

        body.loop(max_iterations=3, until=lambda loop: loop.index == 2)

    a_large_result_that_is_passed_on_is_read_in_the_next_pass_of_a_loop()


def test_a_large_result_that_is_passed_on_is_read_in_the_next_pass_of_a_loop(run):
    assert run.state == "success"
    assert run.stack.sql(
        "SELECT count(*) FROM task_instance WHERE run_id = :run AND task_id = 'body.work'", run=run.run_id
    ) == [(2,)]


if in_dag_file():

    @dag
    def a_mapped_groups_large_results_are_read_in_the_next_pass_of_a_loop():
        @task
        def work(x, *, loop):
            if loop.index == 2:
                assert [list(result) for result in loop.previous] == [[noise(10 + each, 200_000) for each in range(2)]]
            return noise(10 * loop.index + x, 200_000)

        @task_group
        def group(n):
            work.iterate(x=range(2))

        @task_group
        def body():
            group.expand(n=[0])

        body.loop(max_iterations=2)

    a_mapped_groups_large_results_are_read_in_the_next_pass_of_a_loop()


def test_a_mapped_groups_large_results_are_read_in_the_next_pass_of_a_loop(run):
    assert run.state == "success"


if in_dag_file():

    @dag
    def a_task_after_a_loop_gets_a_spread_tasks_records_of_every_pass():
        @task(item_policy=ItemPolicy(tolerated_failures=1))
        def work(x, *, loop):
            if (loop.index, x) == (2, 1):
                raise ValueError("only in the second pass")
            return 10 * loop.index + x

        @task
        def read(found):
            return [record.value or record.state for record in found]

        made = []

        @task_group
        def body():
            made.append(work.spread(2).iterate(x=range(3)))

        body.loop(max_iterations=2)
        read(records(made[0]))

    a_task_after_a_loop_gets_a_spread_tasks_records_of_every_pass()


def test_a_task_after_a_loop_gets_a_spread_tasks_records_of_every_pass(run):
    assert run.xcom("read") == [10, 11, 12, 20, "failed", 22]
