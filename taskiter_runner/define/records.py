"""``records()``: an iterated task's records, in a Dag file."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar, overload

from airflow.sdk import XComArg
from airflow.sdk.definitions.xcom_arg import PlainXComArg

from taskiter_runner.sdk.shapes import is_iterated
from taskiter_runner.storage.results.entries import AnyState, selected_by, selecting

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator

    from taskiter_runner.define.typed import Output, RecordsOutput

T = TypeVar("T")


class RecordsArg(PlainXComArg):
    """Airflow allows these three only on a return value, since its scheduler knows the length of no other XCom."""

    map, zip, concat = XComArg.map, XComArg.zip, XComArg.concat


@overload
def records(output: Output[T], state: AnyState | None = None, *, fresh: bool | None = None) -> RecordsOutput[T]: ...


@overload
def records(
    output: XComArg | BaseOperator, state: AnyState | None = None, *, fresh: bool | None = None
) -> RecordsOutput[Any]: ...


def records(output: XComArg | BaseOperator, state: AnyState | None = None, *, fresh: bool | None = None) -> Any:
    """
    Refer to the records of an iterated task's items. A task that takes this gets a lazy sequence of `ItemRecord`.

    They can be read however the task has ended. To run after its failure, the reader needs ``trigger_rule="all_done"``.

    :param output: What ``.iterate()`` returned, or its ``output``.
    :param state: Only those that are ``"success"``, ``"skipped"``, ``"failed"`` or ``"unfinished"``. Or with
        ``"removed"``, the last records of the keys that have left an incremental task's input.
    :param fresh: Only those that have run since the last Dag run that succeeded; or with False, the unchanged ones.
    """
    node: Any = output.operator if isinstance(output, PlainXComArg) else output
    if not is_iterated(node):
        given = f"{node.task_id} does not iterate" if hasattr(node, "task_id") else f"got a {type(output).__name__}"
        raise TypeError(f"records() needs what .iterate() returned, without .map() or the like, and {given}")
    if selected_by(key := selecting(state, fresh))[0] == "removed" and not node.recipe.policy.incremental:
        raise ValueError(f'{node.task_id} has no records of the state "removed"; give it ItemPolicy(incremental=True)')
    return RecordsArg(node, key)
