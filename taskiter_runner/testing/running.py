"""One try of one iterated task, in the caller's process. Only the API server is a stand-in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, overload

from airflow.sdk import DAG, BaseOperator, XComArg, serde

from taskiter_runner.core.stop import Stop
from taskiter_runner.define import api, calls
from taskiter_runner.define.operator import IteratedOperator
from taskiter_runner.inputs.columns import check_iterable
from taskiter_runner.inputs.items import Product, Rows
from taskiter_runner.sdk import features, in_memory
from taskiter_runner.sdk.node import loop_around
from taskiter_runner.sdk.shapes import is_iterated
from taskiter_runner.sdk.xcom_args import Reference
from taskiter_runner.sdk.xcoms import RETURN_KEY
from taskiter_runner.storage.keys import RECORDS_KEY
from taskiter_runner.storage.results.iterable import XComIterable
from taskiter_runner.testing.made import make_result
from taskiter_runner.testing.reading import TaskRun

if TYPE_CHECKING:
    from taskiter_runner.define.typed import AsyncTask, Input, ListTask, Output, RowsInput, Task
    from taskiter_runner.items.recipe import Recipe

    Inputs = Mapping[str, Input] | RowsInput

T = TypeVar("T")


class _Options(TypedDict, total=False):
    upstream: Mapping[str, Any] | None
    params: Mapping[str, Any] | None
    logical_date: datetime | None


@overload
def run_task(task: ListTask, inputs: Inputs, **options: Unpack[_Options]) -> TaskRun[Any]: ...


@overload
def run_task(task: AsyncTask[T], inputs: Inputs, **options: Unpack[_Options]) -> TaskRun[T]: ...


@overload
def run_task(task: Task[T] | Output[T], inputs: Inputs | None = None, **options: Unpack[_Options]) -> TaskRun[T]: ...


@overload
def run_task(task: object, inputs: Inputs | None = None, **options: Unpack[_Options]) -> TaskRun[Any]: ...


def run_task(
    task: Any,
    inputs: Any = None,
    *,
    upstream: Mapping[str, Any] | None = None,
    params: Mapping[str, Any] | None = None,
    logical_date: datetime | None = None,
) -> TaskRun[Any]:
    """
    Run one try of an iterated task here, with its policy, sources and resources, and with no database.

    :param task: A ``@task``, a ``@task_group`` or a ``partial()``; or an iterated task of a Dag, or its output.
    :param inputs: A dict of what ``.iterate()`` takes, or what ``.iterate_kwargs()`` takes. For a task of a Dag, they
        replace the inputs that it has.
    :param upstream: By task id, what the tasks have returned whose outputs it takes. For an iterated or mapped one that
        is a list, and for an iterated one it may be a result.
    :param params: As in the ``conf`` of a Dag run.
    :param logical_date: Now, by default. One with no time zone is in UTC.
    """
    features.require(features.UNIT_TESTS, features.DAG_TEST)
    node = task.operator if isinstance(task, XComArg) and hasattr(task, "operator") else task
    running = _alone(node, inputs) if isinstance(node, IteratedOperator) else _alone(_iterated(task, inputs), None)
    xcoms = _xcoms_of_upstreams(running, upstream or {})
    date = logical_date or datetime.now(UTC)
    state, error = in_memory.run_once(running, xcoms, params or {}, date if date.tzinfo else date.replace(tzinfo=UTC))
    if isinstance(error, KeyboardInterrupt):
        raise error
    return TaskRun(running.task_id, state, error, xcoms)


def _iterated(target: Any, inputs: Any) -> IteratedOperator:
    if isinstance(target, BaseOperator | XComArg) or not hasattr(target, "iterate"):
        given = getattr(getattr(target, "operator", target), "task_id", f"a {type(target).__name__}")
        raise TypeError(f"run_task() needs a @task function, a partial() or a task that iterates, and got {given}")
    if inputs is None:
        raise TypeError('run_task() needs the inputs of a task that does not iterate yet, such as {"x": [1, 2]}')
    with DAG(in_memory.RUN_ID, auto_register=False) as dag:
        made: Any = api.iterate(target, **inputs) if isinstance(inputs, Mapping) else api.iterate_kwargs(target, inputs)
    node: Any = getattr(made, "operator", made)
    return node if isinstance(node, IteratedOperator) else next(filter(is_iterated, dag.tasks))  # type: ignore[return-value]


def _alone(node: IteratedOperator, inputs: Any) -> IteratedOperator:
    """Return a copy that runs all the items, even if the task is spread. The Dag keeps its own node."""
    if node.get_dag() is None:
        raise ValueError(f"{node.task_id} is in no Dag; define it in one, or give run_task() what it was made from")
    if node.get_closest_mapped_task_group() or loop_around(node):
        raise ValueError(
            f"{node.task_id} is in a mapped task group or a loop, which needs a scheduler; "
            "give run_task() the @task function or partial() that it was made from, or use dag.test()"
        )
    recipe = node.recipe_in_force()
    alone = object.__new__(IteratedOperator)
    vars(alone).update(vars(node), recipe=recipe if inputs is None else _with_inputs(recipe, inputs), _stop=Stop())
    for limit in ("max_active_tis_per_dag", "max_active_tis_per_dagrun"):  # A collector has left them to its shares.
        vars(alone)[limit] = getattr(node, limit) or recipe.pattern.base_arguments.get(limit)
    return alone


def _with_inputs(recipe: Recipe, inputs: Any) -> Recipe:
    name, own = recipe.pattern.mapped.task_id, recipe.inputs
    if isinstance(own, Rows):
        if isinstance(inputs, Mapping):
            raise TypeError(f"{name} uses .iterate_kwargs(), so its inputs are a list with a dict for each item")
        given, replaced = {"kwargs": inputs}, replace(recipe, inputs=Rows(inputs))
    elif isinstance(inputs, Mapping) and inputs.keys() <= own.value.keys():
        given, replaced = dict(inputs), replace(recipe, inputs=Product({**own.value, **inputs}))
    else:
        raise TypeError(f"{name} iterates over {', '.join(own.value)}, so its inputs are a dict with no other key")
    for argument, value in given.items():
        if not isinstance(value, Reference):
            check_iterable(value, f"the argument {argument!r} of {name}")
    calls.check(replaced.pattern, replaced.inputs)
    return replaced


def _xcoms_of_upstreams(node: IteratedOperator, returned: Mapping[str, Any]) -> in_memory.XComs:
    xcoms: in_memory.XComs = {}
    for task_id, value in returned.items():
        if (producer := node.dag.task_dict.get(task_id)) is None or task_id == node.task_id:
            raise ValueError(f"upstream= names {task_id!r}, which is no other task of the Dag {node.dag_id}")
        if is_iterated(producer):
            xcoms[task_id, RETURN_KEY] = {-1: _stored_result(value, node.dag_id, task_id)}
        elif producer.is_mapped:
            xcoms[task_id, RETURN_KEY] = dict(enumerate(map(serde.serialize, _listed(value, task_id))))
        else:
            by_key = {**value} if isinstance(value, Mapping) and getattr(producer, "multiple_outputs", False) else {}
            for key, each in {**by_key, RETURN_KEY: value}.items():
                xcoms[task_id, key] = {-1: serde.serialize(each)}
    for producer, key in XComArg.iter_xcom_references(node.taken):
        if (producer.task_id, RETURN_KEY if key.startswith(RECORDS_KEY) else key) not in xcoms:
            raise ValueError(
                f"{node.task_id} takes the XCom {key!r} of {producer.task_id}, which does not run here. "
                f"Give what that task returns, as in upstream={{{producer.task_id!r}: ...}}, or give other inputs"
            )
    return xcoms


def _stored_result(value: Any, dag_id: str, task_id: str) -> Any:
    result = value if isinstance(value, XComIterable) else make_result(_listed(value, task_id))
    inline: Any = serde.serialize(result)
    return {**inline["__data__"], "dag_id": dag_id, "task_id": task_id, "run_id": in_memory.RUN_ID}


def _listed(value: Any, task_id: str) -> Sequence[Any]:
    if isinstance(value, str | bytes) or not isinstance(value, Sequence):
        raise TypeError(f"{task_id} has a value for each item, so upstream= needs a list, not a {type(value).__name__}")
    return value
