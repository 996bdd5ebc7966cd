"""Steps that iterate, and batches across items."""

import itertools
import time

import pytest
from airflow.sdk import DAG, task, task_group
from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import ItemPolicy, resource, source
from taskiter_runner.testing import run_task


def batches_of(size):
    """None starts for having waited."""
    return ItemPolicy(batch_size=size, batch_wait=3600)


@task
def same(x):
    return x


@task
def double(x):
    return 2 * x


@pytest.mark.parametrize("is_stored", [True, False])
def test_the_next_step_gets_the_items_results_in_order(is_stored):
    @task(task_concurrency=4, do_xcom_push=is_stored)
    def late(x, offset, ti):
        time.sleep(0.01 / x)
        return x + offset, ti.map_index, ti.index

    @task_group
    def work(numbers, offset):
        return same(late.partial(offset=same(offset)).iterate(x=same.override(do_xcom_push=is_stored)(numbers)))

    rows = [{"numbers": [1, 2, 3], "offset": 10}, {"numbers": [4], "offset": 20}]
    assert run_task(work, rows).result == [[(11, 0, 0), (12, 0, 1), (13, 0, 2)], [(24, 1, 0)]]


def test_an_input_is_whatever_a_task_can_iterate_over():
    @task
    def pair(a, b):
        return f"{a}{b}"

    with DAG("inputs"):

        @task_group
        def work(x, outside):
            listed = same(x)
            crossed = pair.iterate(a=listed.map(abs), b=outside)
            zipped = same.iterate(x=listed.zip(x))
            written = same.iterate(x=[listed, "{{ ti.map_index }}"])
            rows = pair.iterate_kwargs([{"a": x, "b": "!"}])
            return same([crossed, zipped, written, rows])

        node = work.partial(outside=same.override(task_id="letters")(None)).iterate(x=[[-1, 2]])

    assert run_task(node, upstream={"letters": ["a", "b"]}).result == [
        [["1a", "1b", "2a", "2b"], [(-1, -1), (2, 2)], [[-1, 2], "0"], ["[-1, 2]!"]]
    ]


def test_an_input_that_is_empty_huge_or_no_sequence_is_treated_as_for_a_task():
    inputs = {"empty": [], "huge": range(10**12), "text": "abc", "none": None, "dict": {"a": 1}}

    @task_group
    def work(name):
        return same(same.iterate(x=task(lambda name: inputs[name], task_id="list", do_xcom_push=False)(name)))

    empty, huge, text, none, of_dict = run_task(work, {"name": list(inputs)}).records()
    assert (empty.state, of_dict.value, huge.step) == ("skipped", [("a", 1)], "same")
    assert "too many items" in huge.error and "of type str" in text.error and "of type NoneType" in none.error


@pytest.mark.parametrize(("rule", "expected"), [("all_success", None), ("none_failed", [1, 3])])
def test_a_skipped_value_skips_the_next_step_as_a_mapped_instance_would(rule, expected):
    @task
    def odd(x):
        if x % 2 == 0:
            raise AirflowSkipException
        return x

    @task_group
    def work(numbers):
        return same.override(trigger_rule=rule)(odd.iterate(x=numbers))

    assert [each.value for each in run_task(work, {"numbers": [[1, 2, 3], [1]]}).records()] == [expected, [1]]


@pytest.mark.parametrize(("tolerated", "expected"), [(0, None), ("50%", [1.0])])
def test_a_failed_value_fails_the_step_unless_it_is_tolerated(tolerated, expected):
    @task_group
    def work(numbers):
        invert = task(lambda x: 1 / x, task_id="invert", item_policy=ItemPolicy(tolerated_failures=tolerated))
        return same(invert.iterate(x=numbers))

    record = run_task(work, {"numbers": [[1, 0]]}).records()[0]
    assert (record.value, record.step) == (expected, None if expected else "invert")


def test_a_source_takes_the_items_values_a_resource_and_another_source():
    @resource
    def step():
        yield 10

    @source
    def count(n):
        yield from range(n)

    @source
    def scaled(numbers, factor, text):
        refilled = []
        for number in numbers:
            refilled[:] = [number * factor, text]
            yield refilled

    @source
    async def letters(n, ti):
        for letter in "abc"[:n]:
            yield f"{letter}{ti.map_index}"

    @task_group
    def work(n):
        first = same.iterate(x=scaled(count(same(n)).map(lambda x: x + 1), step(), "{{ ti.map_index }}"))
        return same([first, same.iterate(x=letters(n).map(str.upper))])

    assert run_task(work, {"n": [1, 2]}).result == [[[[10, "0"]], ["A0"]], [[[10, "1"], [20, "1"]], ["A1", "B1"]]]


def test_batches_gather_across_items_whose_partial_arguments_are_equal():
    batches = []

    @task(item_policy=batches_of(4))
    def embed(chunk, tenant):
        batches.append((tenant, len(chunk)))
        return [f"{tenant}{each}" for each in chunk]

    @task_group(task_concurrency=10)
    def work(tenant, chunks):
        return same(embed.partial(tenant=tenant).iterate(chunk=chunks))

    rows = [{"tenant": "ab"[n % 2], "chunks": [n, n + 10, n + 20]} for n in range(6)]
    assert run_task(work, rows).result == [[f"{row['tenant']}{each}" for each in row["chunks"]] for row in rows]
    assert sorted(batches) == [(tenant, size) for tenant in "ab" for size in (1, 4, 4)]


def test_with_no_width_given_enough_items_are_in_flight_to_fill_a_batch():
    sizes = []

    @task(item_policy=batches_of(50))
    def load(x):
        sizes.append(len(x))
        return [ValueError("bad") if each == 14 else each for each in x]

    run = run_task(task_group(group_id="work")(lambda x: load(double(x))), {"x": range(120)})
    assert sorted(sizes) == [20, 50, 50] and [each.index for each in run.records("failed")] == [7]


def test_a_batch_can_not_push_since_its_items_part():
    @task(item_policy=batches_of(2))
    def load(x, ti):
        ti.xcom_push("count", len(x))

    assert "can't push" in run_task(task_group(group_id="work")(lambda x: load(x)), {"x": [1]}).records()[0].error


@pytest.mark.parametrize(("in_flight", "width", "size"), list(itertools.product([1, 3, 50], [1, 4], [1, 2, 100])))
def test_no_mix_of_widths_batches_and_nesting_waits_for_ever(in_flight, width, size):
    batched = task(lambda x: x, task_id="batched", task_concurrency=width, item_policy=batches_of(size))

    @task
    def spread_out(x):
        if x % 5 == 4:
            raise AirflowSkipException
        return [x] * (x % 4)

    @task(trigger_rule="none_failed")
    def join(many, one):
        return sum(many or ()) + one

    @task_group(task_concurrency=in_flight)
    def work(x):
        many = batched.iterate(x=batched.iterate(x=spread_out(batched(x))))
        return batched(join(many, batched(x)))

    assert run_task(work, {"x": range(12)}).result == [x + (x * (x % 4) if x % 5 < 4 else 0) for x in range(12)]


def test_a_batchs_template_can_not_hold_one_items_value():
    @task_group
    def work(x):
        batched = task(lambda part, text: [text] * len(part), task_id="batched", item_policy=batches_of(9))
        (value := same(x)) >> batched.partial(text=f"of {value}").iterate(part=[0])

    assert all("no one item's value" in each.error for each in run_task(work, {"x": [1, 2]}).records())


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_key_of_multiple_outputs_is_a_list_too(is_stored):
    named = task(lambda x: {"a": x}, task_id="named", multiple_outputs=True, do_xcom_push=is_stored)
    work = task_group(group_id="work")(lambda x: same(named.iterate(x=x)["a"]))
    assert run_task(work, {"x": [[1, 2]]}).result == [[1, 2]]


def test_a_tolerated_value_is_in_the_log_and_in_the_steps_record(caplog):
    @task_group
    def work(numbers):
        invert = task(lambda x: 1 / x, task_id="invert", item_policy=ItemPolicy(tolerated_failures=1))
        return same(invert.iterate(x=numbers))

    said = "1 of 3 values failed and were left out, first value 1: ZeroDivisionError: division by zero"
    records = run_task(work, {"numbers": [[1, 0, 2], [1]]}).records()
    assert [each.steps["invert"].error for each in records] == [said, None]
    assert f"work[0]: in the step invert, {said}" in caplog.text
