"""Where in an iterated task a source or a resource may stand."""

from __future__ import annotations

from taskiter_runner.inputs.calls import calls_in, refuse_uncalled
from taskiter_runner.inputs.items import Product, Rows
from taskiter_runner.inputs.resources import Resource
from taskiter_runner.sdk.pattern import Pattern


def check(pattern: Pattern, inputs: Product | Rows) -> None:
    _check_input(pattern.mapped.task_id, inputs)
    _check_partial_arguments(pattern)


def _check_input(task: str, inputs: Product | Rows) -> None:
    given = inputs.value if isinstance(inputs, Product) else {"": inputs.value}
    for position, (name, value) in enumerate(given.items()):
        for call in calls_in(value):
            if isinstance(call, Resource):
                raise TypeError(f"{task} can't iterate over {call.of}, which all items share; pass it to .partial()")
            if call is not value:
                raise TypeError(
                    f"{task} has {call.of} inside a {type(value).__name__}. Pass it as the input itself; "
                    "to join several, write a source that takes them as arguments"
                )
            if position:
                raise TypeError(
                    f"{task} would have to run {call.of} again for each value of {next(iter(given))!r}. "
                    f"Put {name}= first, or write one source that yields the pairs"
                )


def _check_partial_arguments(pattern: Pattern) -> None:
    task = pattern.mapped.task_id
    for value in (*pattern.operator_arguments.values(), *pattern.function_arguments.values()):
        refuse_uncalled(value)
    for call in calls_in([pattern.operator_arguments, pattern.function_arguments, pattern.defaults]):
        if not isinstance(call, Resource):
            raise TypeError(f"{task} has {call.of} in .partial(), but items can't share it; pass it to .iterate()")
        call.check_user(task, is_async=pattern.seems_async)
