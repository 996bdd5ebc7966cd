"""Dags of Python functions."""

import asyncio
import datetime
import decimal

from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import BaseOperator, get_current_context, task, task_group
from both_ways import both_ways, collect, note


class Echo(BaseOperator):
    template_fields = ("text",)

    def __init__(self, *, text, suffix="", **kwargs):
        super().__init__(**kwargs)
        self.text, self.suffix = text, suffix

    def execute(self, context):
        return self.text + self.suffix


def power(base, exponent, templates_dict):
    return base**exponent, templates_dict["at"]


@both_ways(default_args={"suffix": "!", "unit": "kg"}, params={"who": "all", "greeting": "hi"})
def functions(over):
    @task
    def typed(a, b, unit):
        return (a, b, unit, decimal.Decimal(a), datetime.date(2020, 1, a), {a})

    @task
    async def awaited(pair):
        await asyncio.sleep(0)
        return list(pair), get_current_context()["ti"].map_index

    @task
    def split(x, ti) -> dict[str, int]:
        ti.xcom_push("pushed", -x)
        return {"half": x // 2, "own": ti.xcom_pull(key="pushed", map_indexes=ti.map_index)}

    classic = PythonOperator.partial(
        task_id="classic", python_callable=power, op_args=[2], templates_dict={"at": "at {{ ti.map_index }}"}
    )
    greet = Echo.partial(task_id="greet", text="{{ params.greeting }} {{ params.who }}")
    parts = over(split, x=[4, 6])
    collect(
        over(typed, a=[1, 2], b=["x"]),
        over(awaited, pair={"k": 1, "l": 2}),
        over.rows(classic, [{"op_kwargs": {"exponent": 3}}, {"op_kwargs": {"exponent": 4}}]),
        over(greet, params=[{"who": "Ann"}, {"greeting": "bye"}]),
        parts,
        half=parts["half"],
        pushed=parts["pushed"],
    )


@both_ways()
def chains(over):
    @task
    def add(x, y):
        return x + y

    @task(multiple_outputs=False)
    def results(last, ti):
        first = {"task_ids": "first"}
        pulls = {
            "all": list(ti.xcom_pull(**first)),
            "one": ti.xcom_pull(**first, map_indexes=1),
            "some": ti.xcom_pull("first", map_indexes=range(1, 3), default="none"),
            "two tasks": ti.xcom_pull(task_ids=["first", "last"]),
            "one of two tasks": ti.xcom_pull(task_ids=(name for name in ("first", "last")), map_indexes=0),
            "awaited": asyncio.run(ti.axcom_pull(**first, map_indexes=1)),
            "no such key": ti.xcom_pull(task_ids=["first"], key="other"),
            "no such key at an index": ti.xcom_pull(**first, key="other", map_indexes=0, default="none"),
        }
        return {"last": list(last), **pulls}

    first = over(add.override(task_id="first").partial(y=10), x=[1, 2])
    own = "{{ ti.xcom_pull(task_ids='first', map_indexes=ti.map_index) }}+"
    second = over(add.override(task_id="second").partial(x=own), y=first.map(lambda x: f"{x}"))
    results(add.override(task_id="last").partial(y="!").expand(x=second))


@both_ways()
def groups(over):
    @task
    def prepare(x):
        note("prepare", x)

    @task
    def clean(x):
        note("clean", x)

    @task
    def work(x, ti, task):
        if x == 2:
            raise ValueError(x)
        note(ti.task_id, task.task_id, sorted(task.upstream_task_ids))

    @task_group
    def outer():
        @task_group
        def inner():
            return over(work, x=[1, 2])

        return inner()

    setup = over(prepare, x=[1])
    setup >> outer() >> over(clean, x=[1]).as_teardown(setups=setup)
