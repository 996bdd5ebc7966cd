"""The wrappers for where Airflow treats a mapped task specially. Any task may import this, so it imports little."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from taskiter_runner.sdk import features
from taskiter_runner.sdk.shapes import is_iterated


def xcom_pull(wrapped: Callable[..., Any], ti: Any, args: Any, kwargs: Any) -> Any:
    request = _named(args, kwargs)
    if steps := _steps_among(ti, request):
        from taskiter_runner.storage.results import pulling

        return pulling.pull_with_steps(ti.xcom_pull, request, steps)
    if not (iterated := _iterated_among(ti, request)):
        return _unless_unopened(wrapped(**request))
    from taskiter_runner.storage.results import pulling

    return pulling.pull(wrapped, request, iterated)


async def axcom_pull(wrapped: Callable[..., Any], ti: Any, args: Any, kwargs: Any) -> Any:
    request = _named(args, kwargs)
    if not (_iterated_among(ti, request) or _steps_among(ti, request)):
        return _unless_unopened(await wrapped(**request))
    from taskiter_runner.sdk import xcoms

    return await xcoms.awaited(lambda: ti.xcom_pull(**request))


def resolve(wrapped: Callable[..., Any], reference: Any, args: Any, kwargs: Any) -> Any:
    if not is_iterated(reference.operator):
        return wrapped(*args, **kwargs)
    from taskiter_runner.storage.results import pulling

    return pulling.resolve(reference, (*args, *kwargs.values())[0], wrapped)


def detect_dependencies(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    found, node = wrapped(*args, **kwargs), (*args, *kwargs.values())[0]
    if is_iterated(node):
        of_steps = (each for recipe in node.recipe.of_steps for each in wrapped(recipe.pattern.mapped))
        found |= {each for each in of_steps if each.dependency_type in ("trigger", "sensor")}
    return found


def _unless_unopened(pulled: Any) -> Any:
    """Another Dag's result outlives a misfit of the rows that open it, and its handle would pass for a dict."""
    if features.ITERATION.misfit:
        from taskiter_runner.storage.results.opening import has_mark

        if any(map(has_mark, pulled if type(pulled) is list else [pulled])):
            features.require()
    return pulled


def _named(args: Any, kwargs: Any) -> dict[str, Any]:
    request = dict(**dict(zip(("task_ids", "dag_id", "key", "include_prior_dates"), args, strict=False)), **kwargs)
    if isinstance(task_ids := request.get("task_ids"), Iterable) and not isinstance(task_ids, str):
        request["task_ids"] = list(task_ids)  # It may be a generator, and is read twice.
    return request


def _iterated_among(ti: Any, request: dict[str, Any]) -> dict[str, Any]:
    tasks, task_ids = _asked_for(ti, request)
    return {each: node for each in task_ids if is_iterated(node := tasks.get(each))}


def _steps_among(ti: Any, request: dict[str, Any]) -> dict[str, tuple[str, str | None]]:
    """Return the group and the name of each that is a step. The one that gives the result has no name."""
    tasks, task_ids = _asked_for(ti, request)
    unknown = [each for each in task_ids if each and each not in tasks]
    groups = [(node.task_id, node.recipe.group) for node in filter(is_iterated, tasks.values())] if unknown else []
    return {
        step.node.task_id: (task_id, None if at == group.result else step.name)
        for task_id, group in groups
        for at, step in enumerate(group.steps if group else ())
        if step.node.task_id in unknown
    }


def _asked_for(ti: Any, request: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Only this Dag's tasks are known without a request. A callback in the Dag processor may know none."""
    dag = getattr(ti, "task", None) and ti.task.get_dag()
    if not dag or request.get("dag_id") not in (None, ti.dag_id):
        return {}, []
    task_ids = request.get("task_ids")
    return dag.task_dict, task_ids if isinstance(task_ids, list) else [task_ids]
