"""Telling each item's result in what a call with a batch has returned."""

from __future__ import annotations

from collections.abc import Collection, Generator, Iterable, Mapping, Set
from typing import Any

from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner.core.errors import message_of
from taskiter_runner.core.outcome import Outcome
from taskiter_runner.items import tables
from taskiter_runner.items.xcoms import PushedXComs, encoded, handed_on
from taskiter_runner.storage import codec


class WrongAnswer(ValueError):
    """A call has returned something other than one value for each item."""


def outcome_of(task: Any, result: Any, pushed: str | None, operator: Any) -> Outcome:
    """
    A value that can't be stored fails only its own item.

    :param pushed: What the call has pushed as its return value.
    """
    size = len(task.slice.positions)
    if result is None and pushed is not None:
        result = codec.decode(pushed)
    outcome = Outcome(task, task.slice, [None] * size, {}, {}, outputs={})
    if (step := task.builder.step) and step.hands_on:
        outcome.held = [None] * size
    if not (operator.do_xcom_push or outcome.held):
        answers = _errors_in(task, result)
    elif result is None:
        answers, outcome.values = None, ["null" if operator.do_xcom_push else None] * size
    elif _is_list(rows := _as_rows(task, result)):
        _check_order(task, result, rows)
        answers = list(rows)
    else:
        raise WrongAnswer(
            f"{task.name} returned a {type(result).__name__}, but with batch_size a call returns a list, a "
            "DataFrame or an array with one value or row for each item, or None; "
            "set do_xcom_push=False if its result is of no use"
        )
    if answers is not None and len(answers) != size:
        raise WrongAnswer(
            f"{task.name} returned {len(answers):,} values for {size:,} items; return "
            "one for each item, in their order, with an exception in the place of one that fails, or return None"
        )
    for offset, answer in enumerate(answers or ()):
        _note(outcome, offset, answer, operator)
    return outcome


def _note(outcome: Any, offset: int, answer: Any, operator: Any) -> None:
    if isinstance(answer, AirflowSkipException):
        outcome.skips[offset] = message_of(answer)
    elif isinstance(answer, BaseException):
        outcome.errors[offset] = answer
    elif outcome.held:
        outcome.held[offset] = handed_on(answer, outcome.task.builder.step)
    elif operator.do_xcom_push:
        try:
            text = encoded(answer)
            if operator.multiple_outputs and answer is not None:
                (outputs := PushedXComs()).push_outputs(answer)
                outcome.outputs[offset] = dict(outputs)
            outcome.values[offset] = text
        except Exception as error:
            outcome.errors[offset] = error


def _as_rows(task: Any, result: Any) -> Any:
    try:
        return tables.rows_of(result) if tables.is_table(result) else result
    except Exception as error:
        raise WrongAnswer(
            f"{task.name} returned a {type(result).__name__} that can't be cut into rows: {error}"
        ) from error


def _check_order(task: Any, result: Any, rows: Any) -> None:
    if tables.is_table(result) and tables.is_reordered(result, rows, task.slice.arguments):
        raise WrongAnswer(
            f"{task.name} returned a {type(result).__name__} whose rows are in another order than the items, so "
            "they would get each other's. Keep the order, as with groupby(sort=False), reindex() or sort_index(); "
            "or if it is right, return a list"
        )


def _errors_in(task: Any, result: Any) -> list[Any] | None:
    """For a result that is not stored. Only a generator is run to its end: a cursor, say, may have no rows."""
    returned = result
    if tables.is_table(result):
        result = _as_rows(task, result) if tables.may_hold_objects(result) else None
    elif isinstance(result, Generator | map | filter | zip):
        result = list(result)
    if isinstance(result, Collection) and _is_list(result):
        errors = list(map(_error_in, result))
        if all(error is None for error in errors):
            return None
        _check_order(task, returned, result)
        return errors
    if (error := _error_in(result)) is not None:
        raise WrongAnswer(
            f"{task.name} returned an exception, and nothing says which item's it is; raise it, or return a list "
            "with one value for each item, and the exception in the place of the one that fails"
        ) from error
    return None


def _is_list(result: Any) -> bool:
    return isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping | Set)


def _error_in(value: Any) -> BaseException | None:
    """Return the value if it is an exception, or else one that is directly inside it, as in a row."""
    inside = (
        value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple | Set) else [value]
    )
    return next((each for each in inside if isinstance(each, BaseException)), None)
