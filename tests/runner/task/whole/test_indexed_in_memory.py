"""What each item has to itself."""

import asyncio
import dataclasses
from concurrent.futures import ThreadPoolExecutor
from datetime import date

from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import DAG, BaseOperator, get_current_context, task

from taskiter_runner.testing import run_task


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


def test_operators_share_no_argument_default_or_param_that_they_change():
    with DAG("meddling", params={"seen": []}, default_args={"headers": []}):
        meddler = Meddler.partial(task_id="classic", box=Box([]), task_concurrency=1).iterate(x=[1, 2])
    assert run_task(meddler).result == [([1], [1], [1], [1]), ([2], [2], [2], [2])]


def test_a_small_value_beside_a_large_one_is_the_items_own():
    def work(x, rows, small):
        small.append(x)
        return len(rows), small

    shared = {"rows": [{"id": number} for number in range(1000)], "small": []}
    operator = PythonOperator.partial(task_id="work", python_callable=work, op_kwargs=shared)
    assert run_task(operator, {"op_args": [[1], [2]]}).result == [(1000, [1]), (1000, [2])]


def test_an_async_item_has_its_context_in_the_loops_executor():
    @task
    async def work(x):
        return await asyncio.get_running_loop().run_in_executor(None, lambda: get_current_context()["ti"].index)

    assert run_task(work, {"x": [0, 0]}).result == [0, 1]


def test_an_item_renders_natively_and_has_its_context_in_its_own_executor():
    @task(render_template_as_native_obj=True)
    def work(x, day):
        with ThreadPoolExecutor(1) as own:
            return day, own.submit(get_current_context).result()["ti"].map_index

    ran = run_task(work.partial(day="{{ macros.datetime(2020, 1, 2).date() }}"), {"x": [0]})
    assert ran.result == [(date(2020, 1, 2), 0)]


def test_an_item_reads_no_value_of_a_sibling():
    @task(task_concurrency=1)
    def work(n, ti):
        ti.xcom_push("k", n)
        return [ti.xcom_pull(key="k", map_indexes=indexes, default="none") for indexes in (0, [0, 1])]

    assert run_task(work, {"n": [7, 8]}).result == [[7, [7, "none"]], ["none", ["none", 8]]]
