"""
Running `BaseOperator`'s own constructor once for all items.

It checks and stores some fifty arguments that rarely differ between items, which is half the time of a minimal one. So
what it left in one operator is copied into the next, whenever it is given the very same arguments. The constructors of
subclasses may act on their arguments, and always run.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from datetime import datetime, timedelta
from enum import Enum
from operator import is_
from typing import Any, NamedTuple

from airflow.sdk import BaseOperator
from airflow.sdk.definitions.param import ParamsDict

BASE_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(BaseOperator.__init__).parameters.items()
    if name not in ("self", "kwargs")
}
BASE_PARAMETERS = frozenset(BASE_DEFAULTS)

FROM_MAPPED = "_BaseOperator__from_mapped"
INIT_KWARGS = "_BaseOperator__init_kwargs"
_BOOKKEEPING = frozenset({FROM_MAPPED, INIT_KWARGS})
_CONTAINERS = (list, dict, set)
_IMMUTABLE = (type(None), int, float, str, Enum, datetime, timedelta)


class _Sample(NamedTuple):
    values: tuple[Any, ...]
    """The very arguments, in their order."""
    contents: dict[str, Any]
    """The arguments by name, with copies of the containers, which someone may change in place."""
    state: dict[str, Any]
    own: list[tuple[str, Callable[[Any], Any]]]
    """The attributes of which each operator needs its own, and how to copy them."""


class BaseConstructor:
    """Serves the operators of one class while it is in `IN_USE`. Any thread may use it."""

    def __init__(self, operator_class: type[BaseOperator]) -> None:
        self._class = operator_class if leaves_base_alone(operator_class) else None
        self._is_wanted = True
        self._sample: _Sample | None = None
        if self._class:
            _wrap_constructor()

    def construct(self, stock: Callable[..., None], operator: BaseOperator, given: dict[str, Any]) -> None:
        state = operator.__dict__
        is_unmapped = state.get(FROM_MAPPED) or given.get("_airflow_from_mapped")
        if type(operator) is not self._class or not is_unmapped or not state.keys() <= _BOOKKEEPING:
            return stock(operator, **given)
        arguments, sample = _effective(given), self._sample
        if sample and _is_same(arguments, sample):
            state.clear()  # An empty dict takes another's table whole.
            state.update(sample.state)
            for name, copier in sample.own:
                state[name] = copier(state[name])
        else:
            stock(operator, **given)
            if self._is_wanted:
                self._is_wanted = False
                self._sample = _sample_of(arguments, state)


IN_USE: ContextVar[BaseConstructor | None] = ContextVar("taskiter_constructor", default=None)


@functools.cache
def _wrap_constructor() -> None:
    """Only in a process that iterates. Not with wrapt, as Airflow compares constructors by identity."""
    stock: Any = BaseOperator.__init__

    @functools.wraps(stock)
    def constructor(self: BaseOperator, *args: Any, **kwargs: Any) -> None:
        if (shared := IN_USE.get()) is None or args:
            stock(self, *args, **kwargs)
        else:
            shared.construct(stock, self, kwargs)

    constructor.__wrapped__ = stock.__wrapped__  # By which Airflow tells the outermost constructor.
    BaseOperator.__init__ = constructor  # type: ignore[method-assign]


def leaves_base_alone(operator_class: type[BaseOperator]) -> bool:
    """Say whether the base constructor calls no code of the subclasses, which might differ by item."""
    own, inherited = (operator_class.__mro__[: -len(BaseOperator.__mro__)], BaseOperator.__mro__)
    return operator_class.__mro__ == own + inherited and not any(
        name in ("__setattr__", "__getattribute__", "_hook_apply_defaults", "_validate_start_from_trigger_kwargs")
        or name.startswith("_convert_")
        or (hasattr(value, "__set__") and (name in BASE_PARAMETERS or hasattr(BaseOperator, name)))
        for cls in own
        for name, value in vars(cls).items()
    )


def _effective(given: dict[str, Any]) -> dict[str, Any]:
    """``default_args`` is a new dict every time, and so is ``params``; an empty one of those counts as none."""
    arguments = given.copy()
    if defaults := arguments.pop("default_args", None):
        for name, value in defaults.items():
            if name in BASE_PARAMETERS:
                arguments.setdefault(name, value)
    if not arguments.get("params"):
        arguments.pop("params", None)
    return arguments


def _is_same(arguments: dict[str, Any], sample: _Sample) -> bool:
    return all(map(is_, arguments.values(), sample.values)) and arguments == sample.contents


def _sample_of(arguments: dict[str, Any], state: dict[str, Any]) -> _Sample | None:
    """None if the constructor made something that a shallow copy would not keep apart."""
    if state["params"]:
        return None
    given = set(map(id, arguments.values()))
    state, own = state.copy(), []
    for name, value in state.items():
        if id(value) in given:
            continue
        if type(value) in _CONTAINERS or type(value) is ParamsDict:
            copier = type(value).copy if type(value) in _CONTAINERS else ParamsDict.__copy__
            own.append((name, copier))
            state[name] = copier(value)
        elif not isinstance(value, _IMMUTABLE):
            return None
    contents = {name: copy.copy(value) if type(value) in _CONTAINERS else value for name, value in arguments.items()}
    return _Sample(tuple(arguments.values()), contents, state, own)
