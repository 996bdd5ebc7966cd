"""A result that no task has made."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner.core import fingerprint
from taskiter_runner.core.outcome import Fault
from taskiter_runner.core.outcome_block import CODES, FAILED, SKIPPED, SUCCESS, OutcomeBlock
from taskiter_runner.items.previews import encoded_input
from taskiter_runner.sdk.in_memory import RUN_ID
from taskiter_runner.sdk.masking import describe
from taskiter_runner.storage import codec
from taskiter_runner.storage.results.format import VERSION, Handle
from taskiter_runner.storage.results.iterable import XComIterable
from taskiter_runner.storage.results.pieces import inline_links
from taskiter_runner.storage.results.records import Records
from taskiter_runner.storage.segments import Part

T = TypeVar("T")

_TASK_ID = "make_result"
_PARTS: tuple[Part, ...] = ("records", "inputs")


def make_result(
    outcomes: Iterable[T | BaseException],
    *,
    keys: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    inputs: Sequence[Mapping[str, Any]] | None = None,
) -> XComIterable[T]:
    """
    Return what a downstream task would get from an iterated task whose items ended like this.

    :param outcomes: Each item's value, or the error with which it failed. An ``AirflowSkipException`` is a skip.
    :param keys: One for each item. So are ``labels``, and ``inputs``, which are the items' arguments by name.
    """
    outcomes = list(outcomes)
    for name, given in {"keys": keys, "labels": labels, "inputs": inputs}.items():
        if given is not None and len(given) != len(outcomes):
            raise ValueError(f"make_result() got {len(outcomes)} outcomes and {len(given)} {name}; give one for each")
    if not all(isinstance(each, Mapping) for each in inputs or ()):
        raise TypeError('each of the inputs of make_result() is a dict of arguments by name, such as {"x": 1}')
    size = len(outcomes)
    rows = OutcomeBlock(list(range(size)), [SUCCESS] * size, [fingerprint.NONE] * size)
    rows.tries, rows.attempts, rows.microseconds = [1] * size, [1] * size, [0] * size
    rows.keys, rows.labels = [str(key) for key in keys or ()], [*(labels or ())]
    rows.inputs = [encoded_input(dict(each)) for each in inputs or ()]
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, AirflowSkipException):
            rows.states[index] = SKIPPED
        elif isinstance(outcome, BaseException):
            rows.states[index] = FAILED
            rows.put("faults", index, Fault(*describe(outcome).partition(": ")[::2]))
        else:
            rows.put("values", index, codec.encode(outcome))
    handle = Handle(VERSION, "", RUN_ID, _TASK_ID, size, inline_links(_TASK_ID, rows, "values"))
    handle.has_names = bool(keys or labels)
    for state, code in CODES.items():
        own = rows.take(rows.positions_in(code))
        handle.records[state], handle.inputs[state] = (inline_links(_TASK_ID, own, part) for part in _PARTS)
    return XComIterable([handle], _no_page, removed=lambda: Records(_TASK_ID, [], "removed"))


def _no_page(task_id: str, key: str) -> NoReturn:
    raise LookupError("every segment is inside the handle")
