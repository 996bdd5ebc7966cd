"""A Dag for dag.test(), which this file calls when it is run."""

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
    for task_id, message in {"show": "does not iterate", "other": "it has none", "group.divide": "are .0, 1"}.items():
        with pytest.raises(LookupError, match=message):
            read_task(run, task_id)
