from collections import Counter

import pytest

from taskiter_conformance.stack import in_dag_file

DAGS = ["dags/kit.py", "dags/clock.py"]

every_kind = pytest.mark.parametrize("kind", ["sync", "coroutine", "deferring", "process"])


def calls(notes, run, task, try_number=1):
    return sorted(each["xs"] for each in notes(run, task, "call") if each["try"] == try_number)


if in_dag_file():
    import asyncio
    from functools import partial

    from airflow.sdk import DAG, Asset, BaseOperator, get_current_context, task
    from airflow.sdk.exceptions import AirflowSkipException
    from clock import LONG, skip_ahead
    from kit import every_kind, note, seen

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


@every_kind
def test_each_item_of_a_batch_has_its_own_result_or_failure(runs, kind):
    seen = runs("batched").xcom("seen")[kind]
    assert seen["values"] == [[x, x * 10] for x in (0, 1, 2, 3, 7, 8, 10, 11)] + [[16, None], [17, None]]
    failures = {index: (label, error) for index, label, error in seen["failures"]}
    assert list(failures) == [4, 6, 9, 12, 13, 14, 15]
    assert (failures[4], failures[9]) == (("x=4", "KeyError: 'four'"), ("x=9", "ValueError: nine"))
    assert "a value of type object can't be stored" in failures[6][1]
    assert f"{kind}[12] (batch of 4) returned 1 values for 4 items" in failures[15][1]


@every_kind
def test_a_list_gets_full_batches_and_only_what_failed_runs_again(runs, notes, kind):
    whole, again = [[*range(first, min(first + 4, 18))] for first in range(0, 18, 4)], [[1], [8, 9], [8], [9], [10, 11]]
    assert calls(notes, runs("batched"), kind) == sorted(whole + again)


@every_kind
def test_a_callback_follows_each_call(runs, notes, kind):
    """A call with a failed item counts as failed, and as for single items, a failure that is tolerated has none."""
    called = [(each["state"], each["index"]) for each in notes(runs("batched"), kind, "callback")]
    assert Counter(called) == Counter(("success", index) for index in (0, 1, 8, 10, 16))


if in_dag_file():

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


@pytest.mark.parametrize("task", ["sync", "process", "steady"])
def test_the_next_try_batches_only_what_is_left(runs, notes, task):
    run = runs("batches_resumed")
    assert calls(notes, run, task, 2) == [[1, 4, 7, 10]]
    assert run.xcom("seen")[task]["values"] == [[x, x] for x in range(12)]


def test_a_partial_template_that_renders_differently_runs_all_again(runs, notes):
    assert calls(notes, runs("batches_resumed"), "changed", 2) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


if in_dag_file():
    with DAG("batch_particulars", default_args={"item_policy": ItemPolicy(batch_size=2)}):

        @task(multiple_outputs=True, outlets=[Asset("batched")])
        def outputs(a, b, ti, outlet_events):
            ti.xcom_push("size", len(a))
            outlet_events[Asset("batched")].extra = {"loaded": True}
            print("loading")
            return ({"sum": x + y} for x, y in zip(a, b, strict=True))

        @task(item_policy=ItemPolicy(batch_size=4, timeout=LONG, split_failed_batches=True, tolerated_failures=1))
        async def hangs(x):
            if 0 in x:
                skip_ahead()
                await asyncio.Event().wait()
            return x

        @task(item_policy=ItemPolicy(batch_size=3))
        def spread(x):
            return [x[0]] * len(x)

        @task
        def pushed(sums, sizes):
            return [list(sums), list(sizes)]

        made = outputs.iterate(a=[1, 2, 3], b=[10])
        pushed(made["sum"], made["size"])
        seen({"hangs": hangs.iterate(x=[0, 1]), "spread": spread.spread(across=2).iterate(x=range(8))})


def test_outputs_are_per_item_and_pushes_and_log_lines_per_call(runs):
    run = runs("batch_particulars")
    assert run.xcom("pushed") == [[11, 12, 13], [2, 1]]
    assert "outputs[2] (batch of 1): loading" in run.log("outputs")


@pytest.mark.parametrize(
    ("task", "values", "error"),
    [
        ("hangs", [[1, 1]], "hangs[0] (batch of 1) timed out after 600 s"),
        ("spread", [[0, 0], [1, 1], [2, 0], [3, 1], [4, 0], [5, 1], [6, 6], [7, 7]], None),
    ],
)
def test_batches_go_with(runs, task, values, error):
    seen = runs("batch_particulars").xcom("seen")[task]
    assert seen["values"] == values
    assert {error in each for _, _, each in seen["failures"]} == ({True} if error else set())
