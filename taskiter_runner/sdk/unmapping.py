"""
Working out once for all items what Airflow gives an operator's constructor.

``unmap`` and the wrapper around each constructor merge the task's arguments with the Dag's defaults. That takes longer
than most constructors do, and only the operator's own arguments differ between items. So once Airflow has made one
operator, the next ones are made by calling the class's constructor with the same arguments but for those.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from airflow.sdk import BaseOperator
from airflow.sdk.bases.operator import get_merged_defaults

from taskiter_runner.sdk.constructor import BASE_PARAMETERS, FROM_MAPPED, INIT_KWARGS, leaves_base_alone

_SET_BY_UNMAP = (
    *("is_setup", "is_teardown", "_on_failure_fail_dagrun"),
    *("returns_dag_result", "downstream_task_ids", "upstream_task_ids"),
)


@dataclass(frozen=True, slots=True)
class Unmapping:
    """Makes the operators for items with one set of argument names. Any thread may use it."""

    operator_class: type[BaseOperator]
    constructor: Any
    arguments: dict[str, Any]
    default_args: dict[str, Any]
    set_afterwards: dict[str, Any]

    @classmethod
    def like(cls, first: BaseOperator, mapped: Any, item: dict[str, Any], own: Collection[str]) -> Unmapping | None:
        """
        None if Airflow did more for the first operator than to pass its arguments on.

        :param first: What ``mapped.unmap(item)`` has just returned.
        :param own: The names of the arguments that each operator gets anew.
        """
        kind = type(first)
        if not (_is_made_as_usual(kind) and mapped.dag and mapped.task_group and BASE_PARAMETERS.isdisjoint(own)):
            return None
        arguments = mapped._get_unmap_kwargs(item, strict=False)
        default_args, params = get_merged_defaults(
            mapped.dag, mapped.task_group, arguments.pop("params"), arguments.pop("default_args", None)
        )
        constructor, state = kind.__init__.__wrapped__, vars(first)  # type: ignore[attr-defined]
        defaulted = (default_args.keys() - arguments.keys()) & inspect.signature(constructor).parameters.keys()
        if params or defaulted or not arguments.keys() <= state[INIT_KWARGS].keys():
            return None
        set_afterwards = {name: state[name] for name in _SET_BY_UNMAP}
        return cls(kind, constructor, arguments | dict.fromkeys(own), default_args, set_afterwards)

    def make(self, shared: dict[str, Any], item: dict[str, Any]) -> BaseOperator:
        arguments = self.arguments.copy()
        arguments |= shared
        arguments |= item
        arguments["default_args"] = self.default_args.copy()
        operator = object.__new__(self.operator_class)
        state = operator.__dict__
        state[INIT_KWARGS], state[FROM_MAPPED] = {}, True
        self.constructor(operator, **arguments)
        del arguments["default_args"]
        state[INIT_KWARGS].update(arguments)
        operator._validate_start_from_trigger_kwargs()
        state.update(self.set_afterwards)
        return operator


def _is_made_as_usual(kind: Any) -> bool:
    """Say whether calling the class does nothing but call Airflow's wrapper around its constructor."""
    wrapper = getattr(kind.__init__, "__code__", None)
    return (
        leaves_base_alone(kind)
        and type(kind).__call__ is type.__call__
        and kind.__new__ is object.__new__
        and getattr(wrapper, "co_qualname", None) == "BaseOperatorMeta._apply_defaults.<locals>.apply_defaults"
    )
