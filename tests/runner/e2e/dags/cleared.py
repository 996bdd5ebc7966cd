"""Readers of a mapped upstream that stop halfway until the test has cleared one of its instances."""

import asyncio
import os
import time
from pathlib import Path

from airflow.sdk import DAG, get_current_context, task

os.environ["AIRFLOW__CORE__XCOM_SEQUENCE_CHUNK_SIZE"] = "2"


def meet(place):
    """Tell the test that this task has come here, and wait until it lets all go on."""
    folder = Path(os.environ["AIRFLOW_HOME"], f"meeting-{os.environ['AIRFLOW_CTX_DAG_RUN_ID']}", place)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / os.environ["AIRFLOW_CTX_TASK_ID"]).touch()
    while not (folder / "go").exists():
        time.sleep(0.05)


def halfway(value):
    if value in (2, 3):
        meet("halfway")
    return value


@task
def forwards(values):
    return [halfway(value) for value in values]


@task
def backwards(values):
    return [halfway(value) for value in reversed(values)][::-1]


@task
def awaited(values):
    async def read():
        return [halfway(value) async for value in values]

    return asyncio.run(read())


@task
def late(values):
    meet("halfway")
    return list(values)


@task(task_concurrency=1)
def echo(x):
    return x


@task(task_concurrency=1)
def look_up(position, values):
    return halfway(values[position])


@task
def listed(results):
    return {name: list(result) for name, result in results.items()}


with DAG("one_is_missing", tags=["steered"], default_args={"retries": 1}):

    @task
    def number(x):
        if get_current_context()["ti"].try_number > 1:
            meet("running again")
        return x

    numbers = number.expand(x=list(range(6)))
    listed(
        {
            **{reader.function.__name__: reader(numbers) for reader in (forwards, backwards, awaited, late)},
            "echo": echo.iterate(x=numbers.map(halfway)),
            "look_up": look_up.partial(values=numbers).iterate(position=range(6)),
        }
    )

with DAG("as_many_as_before", tags=["steered"]):

    @task
    def number(x, without):
        return None if x == without[get_current_context()["ti"].try_number - 1] else x

    forwards.override(task_id="of_the_same")(
        number.override(task_id="same").partial(without=[9, 9]).expand(x=[1, 2, 3])
    )
    swapped = number.override(task_id="swapped").partial(without=[6, 1]).expand(x=[1, 2, 4, 5, 6])
    forwards.override(task_id="of_others")(swapped)

with DAG("stored_by_the_test", tags=["steered"]):

    @task
    def first(values):
        return len(values[0])

    @task
    def lengths(values):
        return [len(value) for value in values]

    texts = task(halfway, task_id="text").expand(value=list(range(5)))
    first(texts)
    lengths(texts)
