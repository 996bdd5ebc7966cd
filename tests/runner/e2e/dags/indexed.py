import asyncio
import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import BaseHook, BaseOperator, Variable, dag, get_current_context, task, task_group
from airflow.sdk.definitions.retry_policy import RetryDecision, RetryPolicy
from airflow.sdk.exceptions import AirflowFailException
from airflow.sdk.log import mask_secret, redact
from helpers import give, named, shown


@dataclasses.dataclass
class Box:
    values: list


class Meddler(BaseOperator):
    def __init__(self, *, x, box, headers, **kwargs):
        super().__init__(**kwargs)
        self.x, self.box, self.headers = x, box, headers

    def execute(self, context):
        self.box.values.append(self.x)
        self.params["seen"].append(self.x)
        context["params"]["seen"].append(self.x)
        self.headers.append(self.x)
        return self.headers, self.box.values, self.params["seen"], context["params"]["seen"]


@dag(params={"seen": []}, default_args={"headers": []})
def items_share_nothing_that_they_change():
    @task(task_concurrency=2)
    def meddle(x, nested, tags, params=None, task_state_store=None):
        x.append(None)
        nested["inner"].append(len(x))
        tags.add(get_current_context()["ti"].map_index)
        params["seen"].append(1)
        before = task_state_store.get("mine")
        task_state_store.set("mine", min(tags))
        task_state_store.set("gone", 1)
        time.sleep(0.1)
        mine = task_state_store.get("mine")
        task_state_store.clear()
        return x, nested, tags, params["seen"], before, mine, task_state_store.get("gone")

    @task(task_concurrency=1)
    def changes_large(x, rows):
        rows[-1]["id"] = x

    def beside_large(x, rows, small):
        small.append(x)
        return len(rows), small

    @task
    async def in_executor(x):
        return await asyncio.get_running_loop().run_in_executor(None, lambda: get_current_context()["ti"].index)

    @task(render_template_as_native_obj=True)
    def native(x, day):
        with ThreadPoolExecutor(1) as own:
            return day, own.submit(get_current_context).result()["ti"].map_index

    @task_group
    def group(outer):
        @task
        def inner(x, outer, ti=None):
            return outer, ti.map_index, ti.index

        shown(inner=inner.partial(outer=outer).iterate(x=[0, 0]))

    rows = [{"id": number} for number in range(1000)]
    shared = {"rows": rows, "small": []}
    shown(
        in_executor=in_executor.iterate(x=[0, 0]),
        native=native.partial(day="{{ macros.datetime(2020, 1, 2).date() }}").iterate(x=[0]),
        decorated=meddle.partial(nested={"inner": []}, tags=set()).iterate(x=[[]] * 3),
        classic=Meddler.partial(task_id="classic", box=Box([]), task_concurrency=1).iterate(x=[1, 2]).output,
        beside_large=PythonOperator.partial(task_id="beside_large", python_callable=beside_large, op_kwargs=shared)
        .iterate(op_args=[[1], [2]])
        .output,
    )
    changes_large.partial(rows=rows).iterate(x=[1, 2])
    group.expand(outer=["a", "b"])


@dag(tags=["steered"])
def lookups():
    @task(task_concurrency=32)
    def in_threads(x, pulled):
        mask_secret(secret := f"hidden-{x}-value")
        connection = BaseHook.get_connection("shared_connection")
        connection.host += str(x)
        return connection.host, connection.extra_dejson, Variable.get("absent", None), redact(secret), pulled

    @task(task_concurrency=32)
    async def on_loop(x):
        if x % 2:
            return (await BaseHook.aget_connection("shared_connection")).host
        await asyncio.sleep(0)
        return BaseHook.get_connection("shared_connection").host

    @task(task_concurrency=1)
    def counts(x):
        Variable.set("counter", str(int(Variable.get("counter")) + 1))
        return Variable.get("counter")

    @task
    def check(threads, loop, counted):
        expected = [(f"host{x}", {"a": 1}, None, "***", "7") for x in range(64)]
        return [list(threads) == expected, list(set(loop)), list(counted)]

    threads = in_threads.partial(pulled="{{ ti.xcom_pull('give') }}").iterate(x=range(64))
    give(7) >> threads
    check(threads, on_loop.iterate(x=range(64)), counts.iterate(x=range(3)))


class ByError(RetryPolicy):
    def evaluate(self, exception, try_number, max_tries, context=None):
        if isinstance(exception, KeyError):
            return RetryDecision.fail()
        return RetryDecision.retry(timedelta(seconds=exception.args[0]), f"index {context['ti'].index}")


@dag(default_args={"retries": 1, "task_concurrency": 2})
def failed_items_decide_the_retry():
    @task
    def raises(error):
        if error:
            raise error

    @task(retries=0, task_concurrency=1)
    def all_fail(x):
        raise ValueError(x)

    named(raises, "retried").iterate(error=[None, ValueError(), SystemExit(3)])
    named(raises, "forbidden").iterate(error=[ValueError(), AirflowFailException("no")])
    named(raises, "policy_fails", retry_policy=ByError()).iterate(error=[ValueError(0), KeyError(), ValueError(0)])
    named(raises, "policy_delays", retry_policy=ByError()).iterate(error=[ValueError(0), ValueError(3), ValueError(1)])
    all_fail.iterate(x=range(100_000))


items_share_nothing_that_they_change()
lookups()
failed_items_decide_the_retry()
