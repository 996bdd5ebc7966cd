"""``xcom_pull`` and the output of an iterated task, which answer as they would for a mapped one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from typing import Any

from airflow.sdk.exceptions import XComNotFound
from airflow.sdk.execution_time.lazy_sequence import LazyXComSequence

from taskiter_runner.core import current
from taskiter_runner.core.graph import step_key
from taskiter_runner.sdk import other_runs, xcoms
from taskiter_runner.sdk.shapes import is_group_read_from_outside
from taskiter_runner.sdk.xcom_args import is_arg_set
from taskiter_runner.storage import finals
from taskiter_runner.storage.keys import ABSENCE_KEY, RECORDS_KEY
from taskiter_runner.storage.results.entries import AnyState, Entries, selected_by
from taskiter_runner.storage.results.fetching import accounts_of, fetch_for
from taskiter_runner.storage.results.format import VERSION, Account, Handle, joined
from taskiter_runner.storage.results.iterable import XComIterable, handle_of, value_at_index
from taskiter_runner.storage.results.records import Records
from taskiter_runner.storage.results.removals import removed_records
from taskiter_runner.storage.xcom_access import XComOwner

_CUT_OFF = "the task is still running, or was killed before it could say how it ended"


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
        result = _shared(stock, {**one, "map_indexes": None, "default": None})
        value = value_at_index(result, index) if result else None
        return request.get("default") if value is None else value

    is_one_index = not isinstance(indexes, Iterable)
    indexes = [indexes] if is_one_index else list(indexes)
    values = [at(task_id, index) for task_id in task_ids for index in indexes]
    return values[0] if is_one_task and is_one_index else values


def pull_with_steps(
    pull_one: Callable[..., Any], request: dict[str, Any], steps: dict[str, tuple[str, str | None]]
) -> Any:
    """
    Answer a call of ``xcom_pull`` that names a step of an iterated task group by the task id that it would have had.

    :param steps: By that id, its group's, and its name unless it gives the group's result.
    """

    def pulled(task_id: str, *, in_a_list: bool) -> Any:
        task_id, name = steps.get(task_id, (task_id, None))
        key = request.get("key", xcoms.RETURN_KEY)
        return pull_one(
            **{**request, "task_ids": [task_id] if in_a_list else task_id, "key": step_key(name, key) if name else key}
        )

    if isinstance(task_ids := request["task_ids"], str):
        return pulled(task_ids, in_a_list=False)
    return [value for each in task_ids for value in pulled(each, in_a_list=True)]


def resolve(reference: Any, context: Any, stock: Callable[[Any], Any]) -> Any:
    """
    Return an iterated task's output. Like a mapped task's, it is a sequence even if the task left no value.

    :param stock: Airflow's own way to resolve this very reference.
    """
    node, ti = reference.operator, context["ti"]
    if reference.key.startswith(RECORDS_KEY):
        return _records(node, context, *selected_by(reference.key))
    try:
        value = stock(context)
    except XComNotFound:
        value = None
    if is_group_read_from_outside(node, ti.task):
        return [] if value is None else value
    if value is None or (isinstance(value := _joined(value), LazyXComSequence) and not value):
        is_silent = reference.key == xcoms.RETURN_KEY and not node.do_xcom_push  # It still has its failures to tell.
        accounts = accounts_of(*runners_of(node, ti)) if is_silent else []
        handles = _handles_in(accounts, node) if all(account.is_finished for account in accounts) else []
        handles = handles or [Handle(VERSION, node.dag_id, ti.run_id, node.task_id, 0)]
        return XComIterable(handles, fetch_for(handles[0]))
    return value


def _records(node: Any, context: Any, state: AnyState | None, fresh: bool | None) -> Records[Any]:
    ti = context["ti"]
    accounts = accounts_of(*runners_of(node, ti))
    passes = [Entries(handle, fetch_for(handle)) for handle in _handles_in(accounts, node)]
    errors = [_CUT_OFF if account.state == "running" else account.error for account in accounts]
    if not passes or (hasattr(type(node), "shares_id") and len(passes) == 1 and passes[0].count("unfinished")):
        # A task or a share that an earlier release ran has left no account, and may have left a result.
        found = node.output.resolve(context)
        handles = [handle_of(each) for each in ([found] if isinstance(found, XComIterable) else found)]
        passes = [Entries(handle, fetch_for(handle)) for handle in handles if handle.items] or passes
        errors += _early_errors(*runners_of(node, ti))
    error = next(filter(None, errors), None)
    if state != "removed":
        return Records(node.task_id, passes, state, error, fresh)
    has_result = other_runs.task_states(node.dag_id, [node.task_id], ti.run_id).get(ti.run_id) == {
        node.task_id: "success"
    }
    return removed_records(XComOwner(node.dag_id, ti.run_id, node.task_id), has_result=has_result, error=error)


def runners_of(node: Any, ti: Any) -> tuple[XComOwner, int | None]:
    """Return the task that runs the node's items, and its map index if the reader is concerned with only one."""
    task_id = node.shares_id if hasattr(type(node), "shares_id") else node.task_id
    is_sibling = node.get_closest_mapped_task_group() and not is_group_read_from_outside(node, ti.task)
    return XComOwner(node.dag_id, ti.run_id, task_id), ti.map_index if is_sibling else None


def _handles_in(accounts: list[Account], node: Any) -> list[Handle]:
    if not hasattr(type(node), "shares_id"):
        return [account.result for account in accounts]
    return [joined(list(shares)) for _, shares in groupby(accounts, lambda account: account.loop_pass)]


def _early_errors(holder: XComOwner, map_index: int | None) -> list[str | None]:
    """Return those of the tries that ended before their first item."""
    if map_index is None:
        return [absence.get("error") for absence in finals.all_stored(holder, ABSENCE_KEY)]
    return [(xcoms.fetch_one_stored(*holder[:3], ABSENCE_KEY, map_index) or {}).get("error")]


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
    return XComIterable(handles, fetch_for(handles[0]))


def _shared(stock: Callable[..., Any], request: dict[str, Any]) -> Any:
    """The items of an iterated task share a result, or each would fetch the handle and a page for its one value."""
    fetch = partial(stock, **request)
    return fetch() if current.lookups is None else current.lookups.get(("result", repr(request)), fetch)


def _flat(values: list[Any]) -> list[Any]:
    return [value for each in values for value in (each if isinstance(each, XComIterable) else [each])] or [None]
