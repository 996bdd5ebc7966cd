"""Which kind of indexed task a slice gets."""

from __future__ import annotations

from taskiter_runner.core.block import Slice
from taskiter_runner.core.fingerprint import SCALARS
from taskiter_runner.items.builder import Builder
from taskiter_runner.items.function import DirectCall, FunctionTask
from taskiter_runner.items.task import IndexedTask

_MOST_SHAPES = 256
_NO_TEXT = SCALARS - {str}


class TaskFactory:
    """Any thread may use it."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._may_call = builder.parent.recipe.pattern.is_plain_task and not builder.has_templates
        self._calls: dict[tuple[str, ...], DirectCall | None] = {}
        """By the names of an item's arguments."""

    def task_for(self, given: Slice) -> IndexedTask:
        """Return a task that is yet to be prepared."""
        call = self.call_for(given)
        return IndexedTask(self.builder, given) if call is None else FunctionTask(self.builder, given, call)

    def call_for(self, given: Slice) -> DirectCall | None:
        """Return how to call the function directly, if that gives for this slice what its operator would."""
        if not self._may_call or given.error is not None:
            return None
        arguments = given.arguments
        for name in given.literals:
            if type(arguments[name]) not in _NO_TEXT:
                if self.builder.has_template(given):
                    return None
                break
        try:
            return self._calls[tuple(arguments)]
        except KeyError:
            pass
        if len(self._calls) >= _MOST_SHAPES:
            return None
        call = self._calls[tuple(arguments)] = self._first_call(given)
        return call

    def _first_call(self, given: Slice) -> DirectCall | None:
        builder = self.builder
        try:
            operator = builder.make_operator(dict(given.arguments))
        except Exception:  # The general path raises it again, for each of these items.
            return None
        fits = DirectCall.fits(operator, {*builder.function_arguments.values, *given.arguments})
        return DirectCall(operator, builder.parent.context.keys()) if fits else None
