import pytest

from taskiter_conformance.stack import in_dag_file

DAGS = "dags/logbook.py"

NAMES = ["a", "flaky", "refused", "b", "broken", "c", "dear", "d", "unpriced"]
ERRORS = {
    "dear": "BadCost: ItemPolicy.cost returned -99, but must return a number, 0 or more",
    "unpriced": "BadCost: ItemPolicy.cost raised ZeroDivisionError: division by zero",
}


if in_dag_file("combined.py"):
    # Every feature at once, for each kind of item. The second try finds the items in another order, and one more.

    import asyncio
    import itertools
    import os

    import httpx
    from airflow.sdk import DAG, BaseOperator, get_current_context, task
    from airflow.triggers.base import BaseTrigger, TriggerEvent
    from logbook import count, write

    from taskiter_runner import ItemPolicy, records, resource, source

    NAMES = ["a", "flaky", "refused", "b", "broken", "c", "dear", "d", "unpriced"]
    _numbers = itertools.count()

    def names(ti):
        yield from NAMES if ti.try_number == 1 else ["new", *NAMES[::-1]]

    @source
    async def anames(ti):
        for name in names(ti):
            yield name

    def client():
        write("opened", name := f"{os.getpid()}.{next(_numbers)}")
        yield name
        write("closed", name)

    async def aclient():
        for name in client():
            yield name

    def answer(name, it):
        write(name, it)
        if name == "refused" and count(name) < 3:  # More often than there are retries.
            response = httpx.Response(429, request=httpx.Request("GET", "http://api"))
            return httpx.HTTPStatusError("429", request=response.request, response=response)
        if name == "flaky" and count(name) == 1:
            return ConnectionError("not yet")
        return name.upper()

    def work(x, it):
        if "broken" in x and get_current_context()["ti"].try_number == 1:
            raise ValueError("broken")
        if isinstance(x, list):
            return [answer(name, it) for name in x]
        if isinstance(value := answer(x, it), Exception):
            raise value
        return value

    async def awork(x, it):
        await asyncio.sleep(0)
        return work(x, it)

    class AtOnce(BaseTrigger):
        def serialize(self):
            return "combined.AtOnce", {}

        async def run(self):
            yield TriggerEvent(None)

    class Deferring(BaseOperator):
        def __init__(self, *, x, it, **kwargs):
            super().__init__(**kwargs)
            self.x, self.it = x, it

        def execute(self, context):
            self.defer(trigger=AtOnce(), method_name="finish")

        def finish(self, context, event):
            return work(self.x, self.it)

    def price(x):
        return sum(-99 if name == "dear" else 1 / (name != "unpriced") for name in (x if isinstance(x, list) else [x]))

    @task(trigger_rule="all_done")
    def seen(found):
        return {name: [[each.key, each.value or each.error] for each in of_task] for name, of_task in found.items()}

    def combined(kind, batch_size):
        policy = ItemPolicy(
            key="{x}",
            retries=1,
            retry_delay=0,
            retry_on=ConnectionError,
            timeout=600,
            adaptive=True,
            rate_limit="1000 tokens per second",
            cost=price,
            tolerated_failures=2,
            reuse_hooks=True,
            run_in="process" if kind == "process" else "thread",
            batch_size=batch_size,
            split_failed_batches=bool(batch_size),
        )
        options = {"task_id": kind, "task_concurrency": 2, "retries": 1, "item_policy": policy}
        if kind == "async":
            return task(awork, **options).partial(it=resource(aclient)())
        if kind == "deferring":
            return Deferring.partial(it=resource(client)(), **options)
        return task(work, **options).partial(it=resource(client, per="thread")())

    with DAG("everything"):
        outputs = [
            combined("sync", 3).iterate(x=anames()),
            combined("async", None).iterate(x=source(names)()),
            combined("deferring", 3).iterate(x=source(names)()).output,
            combined("process", 3).iterate(x=anames()),
            combined("spread", 3).spread(across=2).iterate(x=[name for name in NAMES if name != "broken"]),
        ]
        seen({output.operator.task_id: records(output) for output in outputs})


@pytest.mark.parametrize("kind", ["sync", "async", "deferring", "process", "spread"])
def test_sources_resources_batches_keys_and_limits_go_together_over_two_tries(runs, book, kind):
    run, task, names = runs("everything"), kind, ["new", *NAMES[::-1]]
    if kind == "spread":
        task, names = "spread__shares", [name for name in NAMES if name != "broken"]
    assert run.xcom("seen")[kind] == [[name, ERRORS.get(name, name.upper())] for name in names]
    calls = {name: len(book(run, task, name)) for name in names}
    assert calls == {name: 0 if name in ERRORS else {"flaky": 2, "refused": 3}.get(name, 1) for name in names}
    opened, closed, used = (
        sorted(each.value for each in book(run, task, *of)) for of in (["opened"], ["closed"], names)
    )
    assert opened == closed
    assert set(used) <= set(opened)
