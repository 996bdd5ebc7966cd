import asyncio
import os
import time

from airflow.sdk import dag, task
from airflow.sdk.exceptions import AirflowSkipException
from helpers import echo, give, named, shown

from taskiter_runner import ItemPolicy


@dag
def a_result_serves_every_kind_of_reader():
    @task(task_concurrency=16)
    async def shuffled(x):
        await asyncio.sleep(x * 7 % 5 / 100)
        return [x, "." * 20_000]

    @task
    async def read(values, pulled, templated, ti=None):
        return {
            "async": [value[0] async for value in values] == list(range(100)),
            "aget": (await values.aget(-2))[0],
            "pulled": [type(ti.xcom_pull("shuffled")).__name__, len(await ti.axcom_pull("shuffled")), pulled],
            "templated": templated,
        }

    one = named(echo, "one").iterate(x=[None])
    few = named(echo, "few").iterate(x=[3, 4])
    read(shuffled.iterate(x=range(100)), "{{ ti.xcom_pull('shuffled')[99][0] }}", f"{one} {few}") << [one, few]
    named(give, "expanded").expand(value=few.map(lambda x: str(x)))


@dag
def pushed_keys_are_sequences_and_cost_no_request_per_item():
    @task(task_concurrency=4)
    def pushes(x, ti=None):
        if x % 100:
            return None
        ti.xcom_push("own", (x,))
        time.sleep(0.01)
        return ti.xcom_pull(key="own")

    @task
    def outputs(x) -> dict[str, int]:
        return {"double": 2 * x, "square": x * x}

    pushed, several = pushes.iterate(x=range(300)), outputs.iterate(x=[3, 4])
    silent = named(echo, "silent", do_xcom_push=False).iterate(x=[1])
    shown(own=pushed["own"], square=several["square"], whole=several) << silent

    @task
    def read_back(values):
        return repr([value for value in values if value])

    read_back(pushed)


@dag
def limits_and_bad_results_fail_with_the_way_out():
    @task
    def unstorable(x):
        return object() if x == 1 else x

    @task(item_policy=ItemPolicy(tolerated_failures=1))
    def gappy(x):
        if x == 0:
            raise AirflowSkipException
        return 1 // (x - 1)

    unstorable.iterate(x=range(3))
    gaps, numbers = gappy.iterate(x=range(3)), named(give, "numbers")([0, 1, 2])
    named(echo, "zip_iterated", trigger_rule="all_done").iterate(x=gaps.zip(numbers))
    named(give, "zip_plain", trigger_rule="all_done")(numbers.zip(gaps.map(str)))
    named(give, "too_many").expand(value=named(echo, "long").iterate(x=range(1025)))


@dag(tags=["steered"])
def passed_on():
    @task
    def large(x):
        return str(x) + os.urandom(100_000).hex()

    @task
    def forward(values):
        return {"rows": values}

    @task
    def read(forwarded):
        return [value[0] for value in forwarded["rows"]]

    @task
    def read_directly(values):
        return [value[0] for value in values]

    result = large.iterate(x=range(4))
    read(forward(result))
    read_directly(result.map(str))


a_result_serves_every_kind_of_reader()
pushed_keys_are_sequences_and_cost_no_request_per_item()
limits_and_bad_results_fail_with_the_way_out()
passed_on()
