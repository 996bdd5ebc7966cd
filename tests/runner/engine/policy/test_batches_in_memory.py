"""What a batch's call is given, and what it must return."""

from airflow.sdk import DAG, task

from taskiter_runner import ItemPolicy
from taskiter_runner.testing import run_task


def test_rows_with_other_arguments_are_in_other_batches():
    @task(task_concurrency=1, item_policy=ItemPolicy(batch_size=2))
    def shapes(a, b=None):
        return [[a, b]] * len(a)

    ran = run_task(shapes, [{"a": 1}, {"a": 2, "b": 3}, {"b": 5, "a": 4}])
    assert ran.result == [[[1], None], [[2, 4], [3, 5]], [[2, 4], [3, 5]]]


def test_a_retry_gets_the_rows_as_they_were_before_the_call_changed_them():
    calls = []

    @task(item_policy=ItemPolicy(batch_size=2, retries=1, retry_delay=0))
    def changes_its_rows(row):
        for each in row:
            each["seen"] += 1
        calls.append(len(row))
        if len(calls) == 1:
            raise OSError
        return row

    assert run_task(changes_its_rows, {"row": [{"seen": 0}, {"seen": 10}]}).result == [{"seen": 1}, {"seen": 11}]


def test_a_call_that_returns_no_list_fails_its_items():
    @task(item_policy=ItemPolicy(batch_size=2, tolerated_failures=2))
    def no_list(x):
        return "done"

    result = run_task(no_list, {"x": [0, 1]}).result
    assert result == []
    words = "returned a str, but with batch_size a call returns a list"
    assert [words in each.error for each in result.failures] == [True, True]


def test_an_item_whose_map_fails_is_in_no_batch():
    @task(item_policy=ItemPolicy(batch_size=3, tolerated_failures=1))
    def mapped(x):
        return [len(x)] * len(x)

    with DAG("batched"):
        output = mapped.iterate(x=task(lambda: None, task_id="numbers")().map(lambda x: 1 // x))
    result = run_task(output, upstream={"numbers": [1, 2, 0, 4, 5]}).result
    assert list(result.items()) == [(0, 3), (1, 3), (3, 3), (4, 1)]
    assert ["ZeroDivisionError" in each.error for each in result.failures] == [True]
