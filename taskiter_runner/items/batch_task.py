"""The indexed tasks that run a batch. They differ in what they make of the result, and in their names."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Set
from typing import Any, NamedTuple

from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner.core.current import CURRENT
from taskiter_runner.core.indexes import spell_indexes
from taskiter_runner.items import tables
from taskiter_runner.items.batch import Batch
from taskiter_runner.items.function import FunctionTask
from taskiter_runner.items.task import IndexedTask
from taskiter_runner.items.xcoms import PushedXComs, encoded
from taskiter_runner.sdk.xcoms import RETURN_KEY
from taskiter_runner.storage import rows

log = logging.getLogger("taskiter")


class WrongAnswer(ValueError):
    """A call has returned something other than one value for each item."""


class Answers(NamedTuple):
    """What the rows of a call's items are made from."""

    values: list[Any] | str
    """For each item, its value as a row holds it or the error that it fails with. Or one text for all."""
    pushed: dict[str, str]
    """What the call has pushed."""
    outputs: Mapping[int, dict[str, str]] = {}
    """By position, the XComs that ``multiple_outputs`` gives an item."""
    assets: Any = None

    def with_errors(self, change: Callable[[Any], Any]) -> Answers:
        if isinstance(self.values, str):
            return self
        return self._replace(values=[each if type(each) is str else change(each) for each in self.values])


class NamedAsBatch(IndexedTask):
    """As in ``load[500] (batch of 250)``. If its items are not those that this suggests, it logs which they are."""

    def prepare(self) -> None:
        members = self.item.members if isinstance(self.item, Batch) else ()  # A worker gets no members.
        if members and members[-1].index - self.index >= len(members):
            token = CURRENT.set(None)  # A prefix could ask for the context, which is yet to be made.
            log.info("%s has the items %s", self.early_name(), spell_indexes([each.index for each in members]))
            CURRENT.reset(token)
        super().prepare()

    @property
    def label(self) -> str | None:
        return super().label if self.builder.labels.needs_context else self._size()

    @property
    def label_in_log(self) -> str | None:
        own = self.label if self.builder.labels.needs_context else None
        return ", ".join(filter(None, [self._size(), own]))

    def early_name(self) -> str:
        return self.builder.labels.name(self.index, self._size())

    def _size(self) -> str | None:
        return next((f"batch of {len(column)}" for column in self.item.arguments.values()), None)


class BatchTask(NamedAsBatch):
    def row_for(self, result: Any) -> Any:
        """Return `Answers`. A value that can't be stored fails only its own item."""
        operator = self._operator_or_twin()
        if result is None and self._xcoms:
            result = self._xcoms.pull(RETURN_KEY, None)
        values: list[Any] | str
        outputs: dict[int, PushedXComs] = {}
        if not operator.do_xcom_push:
            values = self._errors_in(result)
        elif _is_list(answers := self._as_rows(result)):
            self._check_order(result, answers)
            values = _texts(result := answers, operator, outputs)
        elif result is None:
            values = "null"
        else:
            raise WrongAnswer(
                f"{self.name} returned a {type(result).__name__}, but with batch_size a call returns a list, a "
                "DataFrame or an array with one value or row for each item, or None; "
                "set do_xcom_push=False if its result is of no use"
            )
        if isinstance(values, list):
            self._suspect_resources(each for each in values if type(each) is not str)
        extras = rows.extras_of(super().row_for(result))
        assets = rows.assets_in(extras)
        return Answers(values, dict(rows.pushed_in(extras)), outputs, assets and json.loads(assets))

    def _as_rows(self, result: Any) -> Any:
        try:
            return tables.rows_of(result) if tables.is_table(result) else result
        except Exception as error:
            raise WrongAnswer(
                f"{self.name} returned a {type(result).__name__} that can't be cut into rows: {error}"
            ) from error

    def _check_order(self, result: Any, answers: Any) -> None:
        if tables.is_table(result) and tables.is_reordered(result, answers, self.item.arguments):
            raise WrongAnswer(
                f"{self.name} returned a {type(result).__name__} whose rows are in another order than the items, so "
                "they would get each other's. Keep the order, as with groupby(sort=False), reindex() or sort_index(); "
                "or if it is right, return a list"
            )

    def _errors_in(self, result: Any) -> list[Any] | str:
        """For a result that is not stored. Only a generator is run to its end: a cursor, say, may have no rows."""
        returned = result
        if tables.is_table(result):
            result = self._as_rows(result) if tables.may_hold_objects(result) else None
        elif isinstance(result, Generator | map | filter | zip):
            result = list(result)
        if isinstance(result, Collection) and _is_list(result):
            errors = list(map(_error_in, result))
            if all(error is None for error in errors):
                return rows.NO_VALUE
            self._check_order(returned, result)
            return [rows.NO_VALUE if error is None else _ending(error) for error in errors]
        if (error := _error_in(result)) is not None:
            raise WrongAnswer(
                f"{self.name} returned an exception, and nothing says which item's it is; raise it, or return a list "
                "with one value for each item, and the exception in the place of the one that fails"
            ) from error
        return rows.NO_VALUE

    def _result_text(self, result: Any, operator: Any) -> str:
        if self._xcoms:
            self._xcoms.pop(RETURN_KEY, None)
        return rows.NO_VALUE


class BatchFunctionTask(BatchTask, FunctionTask):
    pass


def _is_list(result: Any) -> bool:
    return isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping | Set)


def _error_in(value: Any) -> BaseException | None:
    """Return the value if it is an exception, or else one that is directly inside it, as in a row."""
    inside = (
        value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple | Set) else [value]
    )
    return next((each for each in inside if isinstance(each, BaseException)), None)


def _ending(error: BaseException) -> Any:
    return rows.SKIPPED if isinstance(error, AirflowSkipException) else error


def _texts(values: Iterable[Any], operator: Any, outputs: dict[int, PushedXComs]) -> list[Any]:
    has_outputs = operator.multiple_outputs
    texts: list[Any] = []
    for value in values:
        if isinstance(value, BaseException):
            texts.append(_ending(value))
            continue
        try:
            if has_outputs and value is not None:
                outputs.setdefault(len(texts), PushedXComs()).push_outputs(value)
            texts.append(encoded(value))
        except Exception as error:
            texts.append(error)
    return texts
