"""A result that no task has made."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner.core.outcome import Fault, State
from taskiter_runner.items.inputs import encoded_input
from taskiter_runner.sdk.in_memory import RUN_ID
from taskiter_runner.sdk.masking import describe
from taskiter_runner.storage import codec, notes
from taskiter_runner.storage.results.format import VERSION, Handle, Page, Part
from taskiter_runner.storage.results.iterable import XComIterable

T = TypeVar("T")

_TASK_ID = "make_result"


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
    values: dict[int, str] = {}
    noted: dict[State, dict[int, str]] = {}
    arguments: dict[State, dict[int, str]] = {}
    for index, outcome in enumerate(outcomes):
        note = notes.Note(1, 1, 0, key=str(keys[index]) if keys else None, label=labels[index] if labels else None)
        state: State = "success"
        if isinstance(outcome, AirflowSkipException):
            state = "skipped"
        elif isinstance(outcome, BaseException):
            state, note.fault = "failed", Fault(*describe(outcome).partition(": ")[::2])
        else:
            values[index] = codec.encode(outcome)
        noted.setdefault(state, {})[index] = f"0 {notes.encode([note])[0]}"
        if inputs:
            arguments.setdefault(state, {})[index] = encoded_input(dict(inputs[index]))
    handle = Handle(
        *(VERSION, "", RUN_ID, _TASK_ID, len(outcomes), _column(values)),
        notes={state: _column(lines) for state, lines in noted.items()},
        inputs={state: _column(lines) for state, lines in arguments.items()},
        has_names=bool(keys or labels),
    )
    return XComIterable([handle], _no_page)


def _column(lines: dict[int, str]) -> list[Part]:
    page = Page(VERSION, "inline.0", [(index, 1) for index in lines], "\n".join(lines.values()))
    return [Part(_TASK_ID, "inline", [len(lines)], [page])] if lines else []


def _no_page(task_id: str, key: str) -> NoReturn:
    raise LookupError("every page is inside the handle")
