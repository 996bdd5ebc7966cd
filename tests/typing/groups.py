"""For mypy and pyright: iterated task groups. Each line that is marked as ignored must be an error."""

from collections.abc import Sequence
from typing import Any, assert_type

from airflow.sdk import task, task_group

from taskiter_runner import ItemPolicy, ItemRecord, StepRecord, iterate, iterate_kwargs, records, spread
from taskiter_runner.testing import run_task


@task
def text(x: int) -> str:
    return str(x)


@task_group
def work(x: int, y: int = 0) -> Any:
    return text(x)


@task
def texts(values: Sequence[str]) -> None: ...


@task
def letters(failed: Sequence[ItemRecord[str]]) -> None: ...


def a_group_iterates_as_a_task_does() -> None:
    texts(iterate(work, x=[1]))
    texts(iterate(work.partial(y=1), x=iterate(text, x=[1])))
    texts(iterate(work.override(task_concurrency=8, item_policy=ItemPolicy(key="{x}")), x=range(3)))
    texts(iterate_kwargs(work, [{"x": 1}]))
    texts(spread(work, across=2).iterate(x=[1]))
    letters(records(iterate(work, x=[1]), "failed"))


def a_record_has_its_steps() -> None:
    record = run_task(work, {"x": [1]}).records()[0]
    assert_type(record.step, str | None)
    assert_type(record.steps["text"], StepRecord)
    assert_type(record.steps["text"].attempts, int)


def mistakes_are_found() -> None:
    iterate(work, x=1)  # type: ignore[call-overload]
    spread(work, across="2")  # type: ignore[call-overload]
