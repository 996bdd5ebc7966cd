"""A Dag for dag.test(), which this file calls when it is run."""

import asyncio
from datetime import timedelta

from airflow.providers.standard.sensors.time_delta import TimeDeltaSensor
from airflow.sdk import DAG, Variable, task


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


with DAG("in_process") as dag:
    wait = TimeDeltaSensor.partial(task_id="wait", deferrable=True).iterate(delta=[timedelta(0)] * 2)
    wait >> show(awaited.iterate(row=flaky.iterate(x=[1, 2, 3])))

if __name__ == "__main__":
    dag.test()
