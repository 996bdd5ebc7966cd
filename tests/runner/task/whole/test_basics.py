from taskiter_conformance.stack import in_dag_file

if in_dag_file():
    import asyncio
    import datetime
    import decimal

    from airflow.sdk import BaseOperator, dag, get_current_context, task

    class Greet(BaseOperator):
        template_fields = ("greeting", "name")

        def __init__(self, *, greeting, name, **kwargs):
            super().__init__(**kwargs)
            self.greeting, self.name = greeting, name

        def execute(self, context):
            return f"{self.greeting} {self.name}"

    @dag
    def sync_async_and_classic_items_give_ordered_results():
        @task(task_concurrency=8)
        def pair(a, b):
            return None if b == "y" else (a, b, decimal.Decimal(a), datetime.date(2020, 1, a))

        @task(task_concurrency=8)
        async def slow_first(x):
            await asyncio.sleep((3 - x) / 20)
            return await asyncio.to_thread(lambda: get_current_context()["ti"].index)

        greet = Greet.partial(task_id="greet", greeting="{{ ti.index }}/{{ ti.map_index }}", task_concurrency=2)

        @task
        def collect(*results):
            return [repr(list(each)) for each in results]

        collect(
            pair.iterate(a=[1, 2], b=("x", "y")), slow_first.stream(x=range(3)), greet.iterate(name=["a", "b"]).output
        )

    sync_async_and_classic_items_give_ordered_results()


def test_sync_async_and_classic_items_give_ordered_results(run):
    assert run.xcom("collect") == [
        "[(1, 'x', Decimal('1'), datetime.date(2020, 1, 1)), None, "
        "(2, 'x', Decimal('2'), datetime.date(2020, 1, 2)), None]",
        "[0, 1, 2]",
        "['0/0 a', '1/1 b']",
    ]


if in_dag_file():

    @dag
    def many_items_take_few_requests():
        @task
        def double(x):
            return 2 * x

        @task
        def check(values):
            return [len(values), sum(values), values[-1], values[70_000:70_002], next(reversed(values))]

        check(double.iterate(x=range(100_000)))
        double.override(task_id="with_callback", on_success_callback=lambda context: None).iterate(x=range(30_000))

    many_items_take_few_requests()


def test_many_items_take_few_requests(run):
    assert run.xcom("check") == [100_000, 99_999 * 100_000, 199_998, [140_000, 140_002], 199_998]
    assert run.requests("double").total() <= 300
    assert run.states["with_callback"] == "success"
