from taskiter_conformance.stack import in_dag_file

DAGS = "dags/both_ways.py"


if in_dag_file():
    # Dags of Python functions.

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


def test_functions_get_the_same_arguments_and_give_the_same_results(same):
    assert same("functions").results == {
        "typed": "[(1, 'x', 'kg', Decimal('1'), datetime.date(2020, 1, 1), {1}), "
        "(2, 'x', 'kg', Decimal('2'), datetime.date(2020, 1, 2), {2})]",
        "awaited": "[(['k', 1], 0), (['l', 2], 1)]",
        "classic": "[(8, 'at 0'), (16, 'at 1')]",
        "greet": "['hi Ann!', 'bye all!']",
        "split": "[{'half': 2, 'own': -4}, {'half': 3, 'own': -6}]",
        "half": "[2, 3]",
        "pushed": "[-4, -6]",
    }


if in_dag_file():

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


def test_results_flow_down_a_chain_and_are_pulled_by_index(same):
    assert same("chains").results == {
        "last": ["11+11!", "12+12!"],
        "all": [11, 12],
        "one": 12,
        "some": [12, "none"],
        "two tasks": [11, 12, "11+11!", "12+12!"],
        "one of two tasks": [11, "11+11!"],
        "awaited": 12,
        "no such key": [None],
        "no such key at an index": "none",
    }


if in_dag_file():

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


def test_a_teardown_follows_a_failure_in_a_nested_group(same):
    seen = same("groups")
    assert seen.states == {"prepare": "success", "outer.inner.work": "failed", "clean": "success"}
    assert seen.notes == [["clean", 1], ["outer.inner.work", "outer.inner.work", ["prepare"]], ["prepare", 1]]
    assert seen.state == "failed"
