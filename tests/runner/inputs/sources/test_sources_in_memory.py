"""What a source takes and gives, within one try."""

import itertools

from airflow.sdk import DAG, task
from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import ItemPolicy, source
from taskiter_runner.testing import run_task

TOLERANT = ItemPolicy(tolerated_failures=1)
PARAMS = {"step": 2}


@task
def same(x):
    return x


@task
async def asame(x):
    return x


@task
def pair(x, y=None):
    return [x, y]


@source
def numbers(stop):
    yield from range(stop)


@source
def regrouped(values, params):
    group = []
    for value in values:
        if value % 3:
            group.append(value)
        if len(group) == params["step"]:
            yield group
            group.clear()


def test_a_source_takes_outputs_templates_and_the_context_and_its_values_are_data():
    @source
    def arguments(given, template, *, ti, params, ds=None, **context):
        yield from [given, template, ti.task_id, params["step"], context["dag"].dag_id, "{{ data }}"]

    with DAG("sourced", params=PARAMS):
        text = same.override(task_id="text")(None)
        output = same.iterate(x=arguments(text, template="{{ params.step + 1 }}"))
    ran = run_task(output, upstream={"text": "{{ data }}"})
    assert ran.result == ["{{ data }}", "3", "same", 2, "sourced", "{{ data }}"]


def test_a_source_regroups_a_result_or_another_source_and_may_refill_its_list():
    with DAG("sourced", params=PARAMS):
        output = same.iterate(x=regrouped(same.override(task_id="upstream").iterate(x=range(9))))
    assert run_task(output, upstream={"upstream": range(9)}).result == [[1, 2], [4, 5], [7, 8]]
    assert run_task(asame, {"x": regrouped(numbers(6))}, params=PARAMS).result == [[1, 2], [4, 5]]


def test_an_async_source_filters_another():
    @source
    async def anumbers(stop):
        for number in range(stop):
            yield number

    @source
    async def evens(values):
        async for value in values:
            if value % 2 == 0:
                yield value

    assert run_task(same, {"x": evens(anumbers(500).map(lambda x: x + 1))}).result == list(range(2, 501, 2))


def test_an_error_in_map_fails_that_item_alone():
    ran = run_task(same.override(item_policy=TOLERANT), {"x": numbers(3).map(lambda x: 6 // x).map(str)})
    assert ran.result == ["6", "3"]


def test_a_bad_row_fails_that_item_alone():
    @source
    def rows():
        yield {"x": 1, "y": 2}
        yield "no mapping"
        yield {"x": 3}

    result = run_task(pair.override(item_policy=TOLERANT), rows()).result
    assert result == [[1, 2], [3, None]]
    assert "needs a mapping for each item, and got a str from the source rows" in result.failures[0].error


def test_a_source_feeds_a_product():
    ran = run_task(pair, {"x": numbers(2), "y": ["{{ params.step }}", "b"]}, params=PARAMS)
    assert ran.result == [[0, "2"], [0, "b"], [1, "2"], [1, "b"]]


def test_an_async_source_that_skips_skips_the_task():
    @source
    async def skips():
        yield 0
        raise AirflowSkipException

    assert run_task(same, {"x": skips()}).state == "skipped"


def test_fail_fast_closes_an_endless_source():
    closed = []

    @source
    def endless():
        try:
            yield from itertools.count()
        finally:
            closed.append(True)

    ran = run_task(task(lambda x: 1 / x, task_id="work", item_policy=ItemPolicy(fail_fast=True)), {"x": endless()})
    assert (ran.state, closed) == ("failed", [True])
