"""``xcom_pull`` and the output of an iterated task, which answer as they would for a mapped one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from airflow.sdk.exceptions import XComNotFound
from airflow.sdk.execution_time.lazy_sequence import LazyXComSequence

from taskiter_runner.core import current
from taskiter_runner.sdk.shapes import is_group_read_from_outside
from taskiter_runner.sdk.xcom_args import is_arg_set
from taskiter_runner.storage import codec
from taskiter_runner.storage.results.format import VERSION, Handle
from taskiter_runner.storage.results.iterable import XComIterable, handle_of
from taskiter_runner.storage.results.pages import Pages, SplitPage


def pull(stock: Callable[..., Any], request: dict[str, Any], nodes: dict[str, Any]) -> Any:
    """
    Answer a call of ``xcom_pull``.

    :param request: Its arguments, by name.
    :param nodes: The iterated tasks among those that it names, by task id.
    """
    # In a mapped task group there is a result for each instance of the group, and those are what a map index selects.
    iterated = {task_id for task_id, node in nodes.items() if node.get_closest_mapped_task_group() is None}
    is_one_task = isinstance(request["task_ids"], str)
    task_ids = [request["task_ids"]] if is_one_task else request["task_ids"]
    if "map_indexes" not in request or not is_arg_set(indexes := request["map_indexes"]):
        if is_one_task:
            return _joined(stock(**request)) if iterated else _of_each_instance(stock(**request))
        pulled = ((each, stock(**{**request, "task_ids": [each]})) for each in task_ids)
        return [value for each, values in pulled for value in (_flat(values) if each in iterated else values)]

    if not iterated:
        return stock(**request)

    def at(task_id: str, index: Any) -> Any:
        one = {**request, "task_ids": task_id, "map_indexes": index}
        if task_id not in iterated or not isinstance(index, int) or index < 0:
            return stock(**one)
        value = _by_index(stock, {**one, "map_indexes": None, "default": None}).get(index)
        return request.get("default") if value is None else value

    is_one_index = not isinstance(indexes, Iterable)
    indexes = [indexes] if is_one_index else list(indexes)
    values = [at(task_id, index) for task_id in task_ids for index in indexes]
    return values[0] if is_one_task and is_one_index else values


def resolve(stock: Callable[[], Any], node: Any, ti: Any) -> Any:
    """Return an iterated task's output. Like a mapped task's, it is a sequence even if the task left no value."""
    try:
        value = stock()
    except XComNotFound:
        value = None
    if is_group_read_from_outside(node, ti.task):
        return [] if value is None else value
    if value is None or (isinstance(value := _joined(value), LazyXComSequence) and not value):
        empty = Handle(version=VERSION, dag_id=node.dag_id, run_id=ti.run_id, task_id=node.task_id, items=0, parts=[])
        return XComIterable(empty, False)
    return value


def _of_each_instance(pulled: Any) -> Any:
    """Airflow unwraps a list of one, after which a group's only result would be taken for the list of its results."""
    return [pulled] if isinstance(pulled, XComIterable) else pulled


def _joined(value: Any) -> Any:
    """Make one result of those of a loop's passes, which is what a task outside it reads. Else return the value."""
    if not isinstance(value, LazyXComSequence | list) or not (passes := list(value)):
        return value
    if not all(isinstance(each, XComIterable) for each in passes):
        return value
    handles = [handle_of(each) for each in passes]
    if len({handle.run_id for handle in handles}) > 1:  # From include_prior_dates; a result belongs to one run.
        return _flat(passes)
    whole = msgspec.structs.replace(
        handles[0],
        items=sum(handle.items for handle in handles),
        parts=[part for handle in handles for part in handle.parts],
        failures=[part for handle in handles for part in handle.failures],
    )
    return XComIterable(whole, False)


class ByIndex:
    """A result's values by their items' indexes, which past a gap are not their positions. Any thread may use it."""

    def __init__(self, result: XComIterable[Any] | None) -> None:
        self._pages = Pages(handle_of(result), handle_of(result).parts, previous_pass=False) if result else None
        self._last: SplitPage | None = None

    def get(self, index: int) -> Any:
        """None if the item left no value."""
        if (lines := self._page_of(index)) is None:
            return None
        before = 0
        for first, count in lines.page.runs:
            if first <= index < first + count:
                return codec.decode(lines.texts[before + index - first])
            before += count
        return None

    def _page_of(self, index: int) -> SplitPage | None:
        if self._pages is None:
            return None
        low, high = 0, min(index + 1, self._pages.length)  # A value's position is never above its index.
        lines = self._last
        while low < high:
            self._last = lines = lines or self._pages.around(high - 1 if low == 0 else (low + high) // 2)
            if index < lines.page.runs[0][0]:
                high = min(high, lines.positions.start)
            elif index >= sum(lines.page.runs[-1]):
                low = max(low, lines.positions.stop)
            else:
                return lines
            lines = None
        return None


def _by_index(stock: Callable[..., Any], request: dict[str, Any]) -> ByIndex:
    """The items of an iterated task share it, or each would fetch the handle and a page for its one value."""

    def fetch() -> ByIndex:
        return ByIndex(stock(**request))

    return fetch() if current.lookups is None else current.lookups.get(("result", repr(request)), fetch)


def _flat(values: list[Any]) -> list[Any]:
    return [value for each in values for value in (each if isinstance(each, XComIterable) else [each])] or [None]
