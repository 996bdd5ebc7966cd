"""The indexed tasks that run a batch. They differ in what they make of the result, and in their names."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, NamedTuple

from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner.core.current import CURRENT
from taskiter_runner.core.indexes import spell_indexes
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
        if isinstance(result, Iterable) and not isinstance(result, str | bytes | Mapping | Set):
            values = _texts(result, operator, outputs)
        elif not operator.do_xcom_push:
            values = rows.NO_VALUE
        elif result is None:
            values = "null"
        else:
            raise WrongAnswer(
                f"{self.name} returned a {type(result).__name__}, but with batch_size a call returns a list with one "
                "value for each item, or None; set do_xcom_push=False if its result is of no use"
            )
        extras = rows.extras_of(super().row_for(result))
        assets = rows.assets_in(extras)
        return Answers(values, dict(rows.pushed_in(extras)), outputs, assets and json.loads(assets))

    def _result_text(self, result: Any, operator: Any) -> str:
        if self._xcoms:
            self._xcoms.pop(RETURN_KEY, None)
        return rows.NO_VALUE


class BatchFunctionTask(BatchTask, FunctionTask):
    pass


def _texts(values: Iterable[Any], operator: Any, outputs: dict[int, PushedXComs]) -> list[Any]:
    is_stored, has_outputs = operator.do_xcom_push, operator.multiple_outputs
    texts: list[Any] = []
    for value in values:
        if isinstance(value, BaseException):
            texts.append(rows.SKIPPED if isinstance(value, AirflowSkipException) else value)
        elif not is_stored:
            texts.append(rows.NO_VALUE)
        else:
            try:
                if has_outputs and value is not None:
                    outputs.setdefault(len(texts), PushedXComs()).push_outputs(value)
                texts.append(encoded(value))
            except Exception as error:
                texts.append(error)
    return texts
