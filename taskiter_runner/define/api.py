"""Where `.iterate()` and its kin lead."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, overload

from taskiter_runner.sdk import features

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, XComArg
    from airflow.sdk.bases.decorator import Task
    from airflow.sdk.definitions.mappedoperator import OperatorPartial

    from taskiter_runner.define.operator import IteratedOperator
    from taskiter_runner.items.recipe import Recipe


class Spread:
    """What ``spread(across=N)`` returns."""

    def __init__(self, target: Any, across: Any) -> None:
        self._target = target
        self._across = across

    def iterate(self, /, **inputs: Any) -> Any:
        from taskiter_runner.define import recipe

        return self._added_to_dag(recipe.of_product(self._target, inputs))

    stream = iterate

    def iterate_kwargs(self, kwargs: Any, *, strict: bool = True) -> Any:
        from taskiter_runner.define import recipe

        return self._added_to_dag(recipe.of_rows(self._target, kwargs, strict=strict))

    def _added_to_dag(self, recipe: Recipe) -> Any:
        from taskiter_runner.define.spread import Collector

        return _as_expand_returns(Collector.spread(recipe, self._across))


@overload
def iterate(target: OperatorPartial, /, **inputs: Any) -> BaseOperator: ...


@overload
def iterate(target: Task[..., Any], /, **inputs: Any) -> XComArg: ...


@overload
def iterate(target: Spread, /, **inputs: Any) -> Any: ...


def iterate(target: Any, /, **inputs: Any) -> Any:
    """
    Return ``target.iterate(**inputs)``, in a form that a type checker accepts.

    :param target: A ``@task`` function, the result of an operator's ``partial()``, or ``spread()`` of either.
    """
    import airflow  # noqa: F401 - It loads the entry point.

    features.require()
    if not hasattr(target, "iterate"):
        raise TypeError(f"iterate() needs a @task function or an operator's partial(), not a {type(target).__name__}")
    return target.iterate(**inputs)


def define_product(target: Any, inputs: dict[str, Any]) -> Any:
    from taskiter_runner.define import recipe

    return _added_to_dag(recipe.of_product(target, inputs))


def define_rows(target: Any, rows: Any, *, strict: bool) -> Any:
    from taskiter_runner.define import recipe

    return _added_to_dag(recipe.of_rows(target, rows, strict=strict))


def _added_to_dag(recipe: Recipe) -> Any:
    from taskiter_runner.define.operator import IteratedOperator

    return _as_expand_returns(IteratedOperator.of(recipe))


def _as_expand_returns(node: IteratedOperator) -> Any:
    return node.output if node.recipe.pattern.is_decorated else node
