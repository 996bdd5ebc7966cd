"""Shared by the Dag files beside it."""

from airflow.sdk import task

from taskiter_runner import XComIterable


@task(trigger_rule="all_done")
def shown(**results):
    """Each result as the repr of its (index, value) pairs, or of its values if it has no gaps."""
    pairs = {name: list(result.items()) for name, result in results.items() if isinstance(result, XComIterable)}
    return {
        name: repr([value for _, value in each] if [i for i, _ in each] == list(range(len(each))) else each)
        for name, each in pairs.items()
    }


@task
def give(value):
    return value


@task(task_concurrency=4)
def echo(**arguments):
    arguments = {name: arguments[name] for name in "abx" if name in arguments}
    return arguments["x"] if "x" in arguments else tuple(arguments.values())


def named(decorated, task_id, **options):
    return decorated.override(task_id=task_id, **options)
