import sys

from taskiter_conformance.stack import Run, in_dag_file

if in_dag_file("in_process.py"):
    # A Dag for dag.test(), which this file calls when it is run.

    import asyncio
    import os
    from datetime import timedelta

    from airflow.providers.standard.sensors.time_delta import TimeDeltaSensor
    from airflow.sdk import DAG, Variable, task, task_group

    from taskiter_runner import ItemPolicy

    @task(retries=1, task_concurrency=4)
    def flaky(x, ti):
        assert x != 2 or ti.try_number == 2
        return [x, ti.try_number, Variable.get("in_process")]

    @task(task_concurrency=4)
    async def awaited(row):
        return [*row, await asyncio.to_thread(Variable.get, "in_process")]

    @task
    def show(rows):
        return list(rows)

    @task(item_policy=ItemPolicy(tolerated_failures=1))
    def large(x):
        return [6 // x, os.urandom(200_000).hex()]

    @task
    def divide(x):
        return 6 // x

    @task_group
    def group(x):
        return divide.iterate(x=x)

    with DAG("in_process") as dag:
        wait = TimeDeltaSensor.partial(task_id="wait", deferrable=True).iterate(delta=[timedelta(0)] * 2)
        wait >> show(awaited.iterate(row=flaky.iterate(x=[1, 2, 3])))
        divide.iterate(x=[1, 2])
        large.spread(across=2).iterate(x=[1, 0, 2, 3])
        group.expand(x=[[1], [2, 0]]) >> show.override(task_id="anyway", trigger_rule="all_done")([])

    if __name__ == "__main__":
        import pytest

        from taskiter_runner.testing import read_task

        run = dag.test()
        assert read_task(run, "divide").result == [6, 3]
        assert read_task(run, "flaky").result == [[1, 1, "v"], [2, 2, "v"], [3, 1, "v"]]
        spread = read_task(run, "large").result
        assert [(index, value[0]) for index, value in spread.items()] == [(0, 6), (2, 3), (3, 2)]
        assert [failure.index for failure in spread.failures] == [1]
        assert read_task(run, "group.divide", map_index=0).result == [6]
        failed = read_task(run, "group.divide", map_index=1)
        assert (failed.state, [each.input for each in failed.records("failed")]) == ("failed", [{"x": 0}])
        for task_id, message in {
            "show": "does not iterate",
            "other": "it has none",
            "group.divide": "are .0, 1",
        }.items():
            with pytest.raises(LookupError, match=message):
                read_task(run, task_id)


def test_dag_test_runs_retries_and_resumes_iterated_tasks(dags):
    dags.set_variable("in_process", "v")
    dags.sql("UPDATE dag SET is_paused = :paused WHERE dag_id = 'in_process'", paused=True)  # Against the scheduler.
    assert dags.spawn("dag-test", sys.executable, dags.home / "dags" / "in_process.py").wait(240) == 0, dags.output(
        "dag-test"
    )[-6000:]
    [(run_id,)] = dags.sql("SELECT run_id FROM dag_run WHERE dag_id = 'in_process'")
    run = Run(dags, "in_process", run_id)
    assert run.state == "success", dags.output("dag-test")[-6000:]
    assert run.xcom("show") == [[1, 1, "v", "v"], [2, 2, "v", "v"], [3, 1, "v", "v"]]
