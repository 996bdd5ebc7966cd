"""Where `.iterate()` and its kin lead."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from taskiter_runner.sdk import features

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, XComArg
    from airflow.sdk.definitions.mappedoperator import OperatorPartial

    from taskiter_runner.define.operator import IteratedOperator
    from taskiter_runner.define.typed import AsyncTask, Group, Input, ListTask, Output, RowsInput, Task
    from taskiter_runner.items.recipe import Recipe

T = TypeVar("T")
Made = TypeVar("Made", covariant=True)

_FEATURES = {"iterate": features.ITERATION, "iterate_kwargs": features.ITERATE_KWARGS, "spread": features.SPREADING}


class Spread(Generic[Made]):
    """What ``spread(across=N)`` returns."""

    def __init__(self, target: Any, across: Any) -> None:
        self._target = target
        self._across = across

    def iterate(self, /, **inputs: Input) -> Made:
        made: Made = define_product(self._target, inputs, self._add)
        return made

    stream = iterate

    def iterate_kwargs(self, kwargs: RowsInput, *, strict: bool = True) -> Made:
        made: Made = define_rows(self._target, kwargs, strict=strict, add=self._add)
        return made

    def _add(self, recipe: Recipe) -> IteratedOperator:
        from taskiter_runner.define.spread import Collector

        return Collector.spread(recipe, self._across)


@overload
def iterate(target: OperatorPartial, /, **inputs: Input) -> BaseOperator: ...


@overload
def iterate(target: ListTask, /, **inputs: Input) -> Output[Any]: ...


@overload
def iterate(target: AsyncTask[T], /, **inputs: Input) -> Output[T]: ...


@overload
def iterate(target: Task[T], /, **inputs: Input) -> Output[T]: ...


@overload
def iterate(target: Group, /, **inputs: Input) -> Output[Any]: ...
@overload
def iterate(target: Spread[T], /, **inputs: Input) -> T: ...


def iterate(target: Any, /, **inputs: Any) -> Any:
    """
    Return ``target.iterate(**inputs)``, in a form that a type checker accepts.

    :param target: A ``@task`` or ``@task_group`` function, an operator's ``partial()``, or ``spread()`` of any.
    """
    return _method(target, "iterate")(**inputs)


@overload
def iterate_kwargs(target: OperatorPartial, /, kwargs: RowsInput, *, strict: bool = True) -> BaseOperator: ...


@overload
def iterate_kwargs(target: ListTask, /, kwargs: RowsInput, *, strict: bool = True) -> Output[Any]: ...


@overload
def iterate_kwargs(target: AsyncTask[T], /, kwargs: RowsInput, *, strict: bool = True) -> Output[T]: ...


@overload
def iterate_kwargs(target: Task[T], /, kwargs: RowsInput, *, strict: bool = True) -> Output[T]: ...


@overload
def iterate_kwargs(target: Group, /, kwargs: RowsInput, *, strict: bool = True) -> Output[Any]: ...
@overload
def iterate_kwargs(target: Spread[T], /, kwargs: RowsInput, *, strict: bool = True) -> T: ...


def iterate_kwargs(target: Any, /, kwargs: Any, *, strict: bool = True) -> Any:
    """Return ``target.iterate_kwargs(kwargs)``, in a form that a type checker accepts."""
    return _method(target, "iterate_kwargs")(kwargs, strict=strict)


@overload
def spread(target: OperatorPartial, /, across: int | XComArg) -> Spread[BaseOperator]: ...


@overload
def spread(target: ListTask, /, across: int | XComArg) -> Spread[Output[Any]]: ...


@overload
def spread(target: AsyncTask[T], /, across: int | XComArg) -> Spread[Output[T]]: ...


@overload
def spread(target: Task[T], /, across: int | XComArg) -> Spread[Output[T]]: ...


@overload
def spread(target: Group, /, across: int | XComArg) -> Spread[Output[Any]]: ...
def spread(target: Any, /, across: Any) -> Any:
    """Return ``target.spread(across)``, in a form that a type checker accepts."""
    return _method(target, "spread")(across)


def _method(target: Any, name: str) -> Any:
    import airflow  # noqa: F401 - It loads the entry point.

    features.require(features.ITERATION, _FEATURES[name], *([features.GROUPS] if _is_group(target) else []))
    if not hasattr(target, name):
        raise TypeError(
            f"{name}() needs a @task or @task_group function or an operator's partial(), not a {type(target).__name__}"
        )
    return getattr(target, name)


def _add(recipe: Recipe) -> IteratedOperator:
    from taskiter_runner.define.operator import IteratedOperator

    return IteratedOperator.of(recipe)


def define_product(target: Any, inputs: dict[str, Any], add: Callable[[Recipe], IteratedOperator] = _add) -> Any:
    from taskiter_runner.define import recipe
    from taskiter_runner.inputs.items import Product

    if _is_group(target):
        return _define_group(target, Product(inputs), add)
    return _as_expand_returns(add(recipe.of_product(target, inputs)))


def define_rows(target: Any, rows: Any, *, strict: bool, add: Callable[[Recipe], IteratedOperator] = _add) -> Any:
    from taskiter_runner.define import recipe
    from taskiter_runner.inputs.items import Rows

    if _is_group(target):
        return _define_group(target, Rows(rows), add)
    return _as_expand_returns(add(recipe.of_rows(target, rows, strict=strict)))


def _is_group(target: Any) -> bool:
    return hasattr(target, "tg_kwargs")


def _define_group(target: Any, inputs: Any, add: Callable[[Recipe], IteratedOperator]) -> Any:
    features.require(features.GROUPS, features.CLASSIC_OPERATORS)  # First, as what follows may not import without it.
    from taskiter_runner.define import group

    return group.define(target, inputs, add)


def _as_expand_returns(node: IteratedOperator) -> Any:
    return node.output if node.recipe.pattern.is_decorated else node
