"""For mypy and pyright, which `make lint` runs. Each line that is marked as ignored must be an error."""

from collections.abc import Iterator, Sequence
from typing import Any, assert_type

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import BaseOperator, task
from airflow.sdk.definitions.mappedoperator import OperatorPartial

import taskiter_runner
from taskiter_runner import ItemFailure, ItemRecord, XComIterable, iterate, iterate_kwargs, records, source, spread
from taskiter_runner.testing import make_result, run_task


@source
def rows() -> Iterator[dict[str, int]]:
    yield {"x": 1}


@task(task_concurrency=2)
def text(x: int) -> str:
    return str(x)


@task
async def half(x: int) -> float:
    return x / 2


@task
def batch(x: list[int]) -> list[int]:
    return x


@task
def texts(values: XComIterable[str]) -> None: ...


@task
def floats(values: Sequence[float]) -> None: ...


@task
def letters(failed: Sequence[ItemRecord[str]]) -> None: ...


def outputs_have_the_type_of_their_items() -> None:
    texts(iterate(text, x=[1]))
    texts(iterate_kwargs(text.partial(), rows()))
    texts(spread(text, across=2).iterate(x=range(3)))
    texts(iterate(spread(text, 2), x=text(1)))
    texts(iterate_kwargs(spread(text, 2), [{"x": 1}]))
    floats(iterate(half, x=[1]))
    floats(iterate(batch, x=[1]))
    letters(records(iterate(text, x=[1]), "failed"))
    texts(iterate(half, x=[1]))  # type: ignore[arg-type]
    floats(spread(text, 2).iterate_kwargs([{"x": 1}]))  # type: ignore[arg-type]
    of_floats = records(iterate(half, x=[1]))
    letters(of_floats)  # type: ignore[arg-type]


def operators_stay_operators(echo: OperatorPartial) -> None:
    assert_type(iterate(echo, bash_command=["true"]), BaseOperator)
    assert_type(iterate_kwargs(echo, [{"bash_command": "true"}]), BaseOperator)
    assert_type(spread(echo, across=2).iterate(bash_command=["true"]), BaseOperator)
    letters(records(iterate(BashOperator.partial(task_id="echo"), bash_command=["true"]).output))


def results_and_records_are_generic(result: XComIterable[str]) -> None:
    assert_type(result[0], str)
    assert_type(next(result.items()), tuple[int, str])
    assert_type(result.records("failed")[0].value, str | None)
    assert_type(result.records()[0].input, dict[str, Any] | None)
    assert_type(result.failures, list[ItemFailure])
    assert_type(run_task(half, {"x": [1]}).result, XComIterable[float])
    assert_type(run_task(iterate(text, x=[1])).records()[0], ItemRecord[str])
    texts.function(make_result(["a", ValueError()]))


def mistakes_are_found() -> None:
    iterate(text, x=1)  # type: ignore[call-overload]
    spread(text, across="2")  # type: ignore[call-overload]
    records(iterate(text, x=[1]), "broken")  # type: ignore[call-overload]
    taskiter_runner.iterated()  # type: ignore[attr-defined]
