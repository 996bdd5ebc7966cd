import asyncio
from functools import partial

from airflow.sdk import DAG, Asset, BaseOperator, get_current_context, task
from airflow.sdk.exceptions import AirflowSkipException
from clock import LONG, skip_ahead
from kit import every_kind, note, noted, seen

from taskiter_runner import ItemPolicy


def called_back(state, context):
    note("callback", state=state, error=repr(context.get("exception")))


CALLBACKS = {f"on_{state}_callback": partial(called_back, state) for state in ("success", "failure", "skipped")}


def answers(xs):
    note("call", xs=xs)
    if 9 in xs:
        raise ValueError("nine")
    if 12 in xs:
        return ["too few"]
    if 16 in xs:
        return None
    special = {4: KeyError("four"), 5: AirflowSkipException(), 6: object()}
    if len(xs) > 1:
        special[1] = ConnectionError("once")
    return [special.get(x, x * 10) for x in xs]


with DAG("batched"):
    seen(
        every_kind(
            answers,
            range(18),
            options=CALLBACKS,
            batch_size=4,
            split_failed_batches=True,
            retries=1,
            retry_delay=0,
            retry_on=ConnectionError,
            tolerated_failures=7,
            label="x={x}",
        )
    )


def first_try_fails_some(xs):
    note("call", xs=xs)
    return [OSError() if x % 3 == 1 and get_current_context()["ti"].try_number == 1 else x for x in xs]


class Insert(BaseOperator):
    template_fields = ("x", "table")

    def __init__(self, *, x, table, **kwargs):
        super().__init__(**kwargs)
        self.x, self.table = x, table

    def execute(self, context):
        return first_try_fails_some([int(x) for x in self.x])


with DAG("batches_resumed", default_args={"retries": 1, "retry_delay": 0, "item_policy": ItemPolicy(batch_size=4)}):
    results = every_kind(first_try_fails_some, range(12), kinds=["sync", "process"], batch_size=4)
    for name, table in {"steady": "t_{{ ti.index }}", "changed": "t_{{ ti.try_number }}"}.items():
        inserts = Insert.partial(task_id=name, table=table).iterate(x=["{{ 0 }}", *map(str, range(1, 12))])
        results[name] = inserts.output
    seen(results)


with DAG("batch_particulars", default_args={"item_policy": ItemPolicy(batch_size=2)}):

    @task(multiple_outputs=True, outlets=[Asset("batched")])
    def outputs(a, b, ti, outlet_events):
        ti.xcom_push("size", len(a))
        outlet_events[Asset("batched")].extra = {"loaded": True}
        print("loading")
        return ({"sum": x + y} for x, y in zip(a, b, strict=True))

    @task(task_concurrency=1)
    def shapes(a, b=None):
        return [[a, b]] * len(a)

    @task(item_policy=ItemPolicy(batch_size=2, retries=1, retry_delay=0))
    def changes_its_rows(row):
        for each in row:
            each["seen"] += 1
        note("call")
        if len(noted("call")) == 1:
            raise OSError
        return row

    @task(item_policy=ItemPolicy(batch_size=4, timeout=LONG, split_failed_batches=True, tolerated_failures=1))
    async def hangs(x):
        if 0 in x:
            skip_ahead()
            await asyncio.Event().wait()
        return x

    @task(item_policy=ItemPolicy(batch_size=2, tolerated_failures=2))
    def no_list(x):
        return "done"

    @task
    def numbers():
        return [1, 2, 0, 4, 5]

    @task(item_policy=ItemPolicy(batch_size=3, tolerated_failures=1))
    def mapped(x):
        return [len(x)] * len(x)

    @task(item_policy=ItemPolicy(batch_size=3))
    def spread(x):
        return [x[0]] * len(x)

    @task
    def pushed(sums, sizes):
        return [list(sums), list(sizes)]

    made = outputs.iterate(a=[1, 2, 3], b=[10])
    pushed(made["sum"], made["size"])
    seen(
        {
            "shapes": shapes.iterate_kwargs([{"a": 1}, {"a": 2, "b": 3}, {"b": 5, "a": 4}]),
            "changes_its_rows": changes_its_rows.iterate(row=[{"seen": 0}, {"seen": 10}]),
            "hangs": hangs.iterate(x=[0, 1]),
            "no_list": no_list.iterate(x=[0, 1]),
            "mapped": mapped.iterate(x=numbers().map(lambda x: 1 // x)),
            "spread": spread.spread(across=2).iterate(x=range(8)),
        }
    )
