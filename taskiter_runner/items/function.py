"""The fast path: a plain ``@task`` with nothing to render is called directly, and the rest is made if it asks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from typing import Any, get_args

from airflow.sdk import BaseOperator
from airflow.sdk.definitions.context import KNOWN_CONTEXT_KEYS

from taskiter_runner.core.fingerprint import SCALARS
from taskiter_runner.core.outcome import Outcome, State
from taskiter_runner.items import context_reads
from taskiter_runner.items.task import IndexedTask
from taskiter_runner.items.xcoms import encoded
from taskiter_runner.sdk import execution, lineage, pattern
from taskiter_runner.sdk.isolation import Copies


class DirectCall:
    """How the function is called for items with one set of argument names, read off an operator made for one."""

    def __init__(self, operator: Any, context_keys: Collection[str]) -> None:
        self.operator = operator
        self.function = operator.python_callable
        self.is_async = operator.is_async
        self.clone: Callable[[], BaseOperator] = pattern.cloner(operator)
        parameters = inspect.signature(self.function).parameters.values()
        self.takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.names = [each.name for each in parameters]
        asks = self.takes_all or any(name in context_keys or _is_in_context(name) for name in self.names)
        self.needs_context = asks or lineage.is_on()  # An item's datasets are read off its operator.
        self.stores_as_it_is = operator.do_xcom_push and not operator.multiple_outputs
        self.followed = {state for state in get_args(State) if execution.has_followup(operator, state)}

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
    _call: DirectCall

    def prepare(self) -> None:
        self.is_async = self._call.is_async

    @property
    def context(self) -> Any:
        """Whenever it is first asked for, it is what the function would find on the general path."""
        if (context := self._context) is None:
            call, arguments = self._call, self._own_arguments()
            operator = call.clone()
            execution.note_asset_arguments(operator, arguments.values())
            made = self.builder.context_around(self, operator)
            made.update(arguments, templates_dict=None)
            taken = made if call.takes_all else {name: made[name] for name in call.names if name in made}
            vars(operator)["op_kwargs"] = taken
            for flag in context_reads.flags_of(taken) if self.builder.is_incremental else ():
                self.note_read(flag)
            context = self._set_once("_context", made)
        return context

    def execute(self) -> Any:
        call = self._call
        return call.function(**(self.operator.op_kwargs if call.needs_context else self._own_arguments()))

    aexecute = execute  # The function's own coroutine is what the caller awaits.

    def outcome_of(self, result: Any) -> Outcome:
        if type(result) in SCALARS:
            if self._call.stores_as_it_is and not (self._context or self._xcoms or self.slice.is_batch):
                return Outcome(self, self.slice, [encoded(result)])
        elif execution.holds_assets(result):
            execution.note_returned_assets(self.operator, result)
        if self._context is not None:
            return super().outcome_of(result)
        return self._outcome_without_assets(result, self._call.operator)

    def end(self, state: State, *, is_still_running: bool = False) -> bool:
        if self._context is None:
            return state in self._call.followed
        return super().end(state, is_still_running=is_still_running)

    def _operator_or_twin(self) -> Any:
        return self._call.operator if self._context is None else self.operator

    def _own_arguments(self) -> dict[str, Any]:
        """The values are its own. The dict may be the item's, and so is only to be read."""
        if (arguments := self._arguments) is None:
            shared, arguments = self.builder.function_arguments, self.slice.arguments
            copies: Copies | None = None
            for value in arguments.values():
                if type(value) not in SCALARS:
                    arguments = self._copy_of(arguments, copies := {})
                    break
            self._arguments = arguments = shared.fresh(self._opened, copies) | arguments if shared.values else arguments
        return arguments

    def _copy_of(self, arguments: dict[str, Any], copies: Copies) -> dict[str, Any]:
        copy, step = self.builder.sharing.copy_of_item, self.builder.step
        if step is None or not step.owned:
            return copy(arguments, copies)  # type: ignore[no-any-return]
        return arguments | copy({name: each for name, each in arguments.items() if name not in step.owned}, copies)  # type: ignore[no-any-return]


def _is_in_context(name: str) -> bool:
    return name in KNOWN_CONTEXT_KEYS or name == "templates_dict"
