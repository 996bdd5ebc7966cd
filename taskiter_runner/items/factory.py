"""Which kind of indexed task an item gets."""

from __future__ import annotations

from taskiter_runner.core.fingerprint import SCALARS
from taskiter_runner.core.item import Item
from taskiter_runner.items.builder import Builder
from taskiter_runner.items.function import Call, FunctionTask
from taskiter_runner.items.task import IndexedTask

_MOST_SHAPES = 256
_NO_TEXT = SCALARS - {str}


class TaskFactory:
    """Any thread may use it."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._may_call = builder.parent.recipe.pattern.is_plain_task and not builder.has_templates
        self._calls: dict[tuple[str, ...], Call | None] = {}
        """By the names of an item's arguments."""
        self._general: type[IndexedTask] = IndexedTask
        self._direct: type[IndexedTask] = FunctionTask
        if builder.parent.policy.batch_size is not None:
            from taskiter_runner.items.batch_task import BatchFunctionTask, BatchTask

            self._general, self._direct = BatchTask, BatchFunctionTask

    def task_for(self, item: Item) -> IndexedTask:
        """Return a task that is yet to be prepared."""
        call = self.call_for(item)
        return (self._general if call is None else self._direct)(self.builder, item, call)

    def call_for(self, item: Item) -> Call | None:
        """Return how to call the function directly, if that gives for this item what its operator would."""
        if not self._may_call or item.error is not None:
            return None
        arguments = item.arguments
        for name in item.literals:
            if type(arguments[name]) not in _NO_TEXT:
                if self.builder.has_template(item):
                    return None
                break
        try:
            return self._calls[tuple(arguments)]
        except KeyError:
            pass
        if len(self._calls) >= _MOST_SHAPES:
            return None
        call = self._calls[tuple(arguments)] = self._first_call(item)
        return call

    def _first_call(self, item: Item) -> Call | None:
        builder = self.builder
        try:
            operator = builder.make_operator(dict(item.arguments))
        except Exception:  # The general path raises it again, for each of these items.
            return None
        fits = Call.fits(operator, {*builder.function_arguments.values, *item.arguments})
        return Call(operator, builder.parent.context.keys()) if fits else None
