"""The tasks before and after the timed one. Item ``i`` is the number ``i``, and so is its result."""

from airflow.sdk import task


@task
def numbers(dag_run=None):
    return list(range(dag_run.conf["items"]))


def count_in_order(results):
    count = 0
    for count, result in enumerate(results, 1):
        if result != count - 1:
            raise ValueError(f"result {count - 1} is {result!r}")
    return count


@task
def check(results):
    return count_in_order(results)


def echo(x):
    return x
