"""
What a type checker is told that a Dag file's references are. Nothing imports this module at run time.

Airflow checks a call of a task against its function's parameters. So a reference passes for the value that it will be.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from airflow.sdk import XComArg

from taskiter_runner.storage.results.iterable import XComIterable
from taskiter_runner.storage.results.records import Records

T = TypeVar("T", covariant=True)

Input: TypeAlias = XComArg | Sequence[Any] | Mapping[Any, Any]
RowsInput: TypeAlias = XComArg | Sequence[XComArg | Mapping[str, Any]]


class Task(Protocol[T]):
    """A ``@task`` function. Airflow's own protocol is invariant, so to pyright no overload but the last would fit."""

    @property
    def __wrapped__(self) -> Callable[..., T]: ...

    def expand(self) -> XComArg: ...


class Group(Protocol):
    """A ``@task_group`` function."""

    @property
    def tg_kwargs(self) -> dict[str, Any]: ...


AsyncTask: TypeAlias = Task[Coroutine[Any, Any, T]]
ListTask: TypeAlias = Task[list[Any] | Coroutine[Any, Any, list[Any]]]
"""Its list is one item's value, or with ``batch_size`` one value for each item. Its type can't tell which."""


class Output(XComIterable[T], XComArg):
    """The output of an iterated task."""


class RecordsOutput(Records[T], XComArg):
    """What ``records()`` returns."""
