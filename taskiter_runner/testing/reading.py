"""What an iterated task has left in its XComs, read outside any task."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from taskiter_runner.core import packing
from taskiter_runner.sdk.in_memory import XComs
from taskiter_runner.storage import xcom_access
from taskiter_runner.storage.keys import RECORDS_KEY, REMOVALS_KEY
from taskiter_runner.storage.results.entries import AnyState
from taskiter_runner.storage.results.format import VERSION, Handle, Removals, joined, read_account
from taskiter_runner.storage.results.iterable import XComIterable
from taskiter_runner.storage.results.reader import Fetch
from taskiter_runner.storage.results.records import ItemRecord, Records
from taskiter_runner.storage.results.removals import records_in
from taskiter_runner.task.spread.across import SHARES_SUFFIX

T = TypeVar("T", covariant=True)


class TaskRun(Generic[T]):
    """How an iterated task has ended. `run_task` and `read_task` make these."""

    def __init__(self, task_id: str, state: str, error: BaseException | None, xcoms: XComs) -> None:
        self.state = state
        """The task's, such as ``"success"``, ``"skipped"`` or ``"failed"``."""
        self.error = error
        """What the task failed with. `read_task` can't know it."""
        self._task_id = task_id
        self._items: XComIterable[T] = items_in(xcoms, task_id, has_result=state == "success")

    @property
    def result(self) -> XComIterable[T]:
        """What a downstream task would get. A task that failed has none, so this raises."""
        if self.state in ("success", "skipped"):
            return self._items
        first = "".join(f"\n  {self._task_id}[{each.index}]: {each.error}" for each in self.records("failed")[:5])
        raise AssertionError(f"{self._task_id} has no result, as its state is {self.state}{first}") from self.error

    def records(self, state: AnyState | None = None, *, fresh: bool | None = None) -> Sequence[ItemRecord[T]]:
        """Return every item's record, or some as for ``records()``, however the task has ended."""
        return self._items.records(state, fresh=fresh)

    def __repr__(self) -> str:
        return f"<TaskRun of {self._task_id}: {self.state}>"


def read_task(dag_run: Any, task_id: str, *, map_index: int = -1) -> TaskRun[Any]:
    """
    Return how an iterated task has ended under ``dag.test()``.

    :param dag_run: What ``dag.test()`` returned.
    :param map_index: For a task in a mapped task group, the instance of the group.
    """
    from airflow.models.xcom import XComModel
    from airflow.utils.session import create_session

    instances = [each for each in dag_run.get_task_instances() if each.task_id == task_id]
    if len(chosen := [each for each in instances if each.map_index == map_index]) != 1:
        known = f"its map indexes are {sorted(each.map_index for each in instances)}" if instances else "it has none"
        raise LookupError(f"{dag_run.run_id} has no single instance of {task_id} at map_index={map_index}; {known}")
    state = str(getattr(chosen[0].state, "value", chosen[0].state))
    xcoms: XComs = {}
    wanted: Any = XComModel.get_many(
        run_id=dag_run.run_id, dag_ids=dag_run.dag_id, task_ids=[task_id, task_id + SHARES_SUFFIX]
    )
    with create_session() as session:
        for row in session.scalars(wanted):
            if row.task_id != task_id or row.map_index == map_index:
                xcoms.setdefault((row.task_id, row.key), {})[row.map_index] = row.value
    if state == "success" and not any(key == RECORDS_KEY for _, key in xcoms):
        raise LookupError(f"{task_id} does not iterate; read its value with xcom_pull")
    return TaskRun(task_id, state, None, xcoms)


def items_in(xcoms: XComs, task_id: str, *, has_result: bool) -> XComIterable[Any]:
    """Return the values and records that a task's account names, or its shares' accounts."""
    firsts = xcoms.get((task_id + SHARES_SUFFIX, RECORDS_KEY)) or xcoms.get((task_id, RECORDS_KEY), {})
    whole, fetch = _readers_of(xcoms)
    accounts = [read_account(firsts[index], whole) for index in sorted(firsts)]

    def removed() -> Records[Any]:
        removals = msgspec.convert(fetch(task_id, REMOVALS_KEY), Removals) if (task_id, REMOVALS_KEY) in xcoms else None
        return records_in(removals, task_id, fetch, has_result=has_result)

    return XComIterable([joined(accounts) if accounts else Handle(VERSION, "", "", task_id, 0)], fetch, removed=removed)


def _readers_of(xcoms: XComs) -> tuple[Callable[[Any], Any], Fetch]:
    by_key = {key: value for (_, key), stored in xcoms.items() for value in stored.values()}  # Pages' keys are unique.

    def whole(first: Any) -> Any:
        return packing.whole(first, lambda key: xcom_access.loaded(key, by_key.get(key)))

    return whole, lambda _, key: whole(xcom_access.loaded(key, by_key.get(key)))
