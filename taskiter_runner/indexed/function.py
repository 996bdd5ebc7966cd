"""The fast path: a plain ``@task`` with nothing to render is called directly, and the rest is made if it asks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, BaseOperator
from airflow.sdk.definitions.context import KNOWN_CONTEXT_KEYS

from taskiter_runner.indexed.isolation import private_copy
from taskiter_runner.indexed.task import IndexedTask
from taskiter_runner.record import rows
from taskiter_runner.sdk import execution, pattern

if TYPE_CHECKING:
    from taskiter_runner.indexed.builder import Builder
    from taskiter_runner.inputs.items import Item


class Call:
    """How the function is called for items with one set of argument names, read off an operator made for one."""

    def __init__(self, operator: Any, context_keys: Collection[str]) -> None:
        self.operator = operator
        self.function = operator.python_callable
        self.is_async = operator.is_async
        self.clone: Callable[[], BaseOperator] = pattern.cloner(operator)
        parameters = inspect.signature(self.function).parameters.values()
        self.takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.names = [each.name for each in parameters]
        self.needs_context = self.takes_all or any(name in context_keys or _is_in_context(name) for name in self.names)

    @staticmethod
    def fits(operator: Any, names: set[str]) -> bool:
        function = operator.python_callable
        kinds = {each.kind for each in inspect.signature(function).parameters.values()}
        return (
            operator.op_kwargs.keys() == names  # Otherwise default_args added some.
            and not any(map(_is_in_context, names))
            and not (operator.templates_dict or execution.has_hooks(operator))
            and not (inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function))
            and not kinds & {inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL}
        )


class FunctionTask(IndexedTask):
    may_wait = False
    has_on_kill = False

    def __init__(self, builder: Builder, item: Item, call: Call) -> None:
        self.builder = builder
        self.item = item
        self.index = item.index
        self.is_async = call.is_async
        self._call = call
        self._arguments: dict[str, Any] = {}

    def prepare(self) -> None:
        self.fingerprint = self.builder.fingerprint(self.item, None)

    @property
    def context(self) -> Any:
        if self._context is None:
            operator = self._call.clone()
            arguments = self._arguments
            operator.__dict__["op_kwargs"] = {name: arguments[name] for name in self._call.names if name in arguments}
            context = self.builder.context_around(self, operator)
            context.update(self._arguments, templates_dict=None)
            self._context = context
        return self._context

    def execute(self) -> Any:
        call = self._call
        shared = self.builder.function_arguments
        arguments = private_copy(self.item.arguments)
        self._arguments = arguments = shared.fresh() | arguments if shared.values else arguments
        if call.needs_context:
            context = self.context
            arguments = {**context} if call.takes_all else {key: context[key] for key in call.names if key in context}
            context["task"].__dict__["op_kwargs"] = arguments
        return call.function(**arguments)

    aexecute = execute  # The function's own coroutine is what the caller awaits.

    def row_for(self, result: Any) -> str:
        if isinstance(result, Asset) or (isinstance(result, list) and any(isinstance(x, Asset) for x in result)):
            execution.note_returned_assets(self.operator, result)
        if self._context is not None:
            return super().row_for(result)
        return rows.write(self.index, self.fingerprint, self._result_text(result, self._call.operator), self._pushed)


def _is_in_context(name: str) -> bool:
    return name in KNOWN_CONTEXT_KEYS or name == "templates_dict"
