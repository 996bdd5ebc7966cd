"""
Noticing what the items of an incremental task read from their context, as far as it differs between Dag runs.

A read counts whoever makes it, be that the user's code, an operator or Airflow on its behalf. What a templated field
reads does not, as the fingerprint has that field as it renders.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from airflow.sdk.definitions.context import KNOWN_CONTEXT_KEYS

from taskiter_runner.core.outcome_block import TOOK_DAY, TOOK_RUN, TOOK_TIMES
from taskiter_runner.inputs.calls import GeneratorCall
from taskiter_runner.inputs.own_code import Code
from taskiter_runner.sdk import features
from taskiter_runner.sdk.instance import is_on_behalf_of_item
from taskiter_runner.sdk.pattern import Pattern

_SAME_IN_EACH_RUN = {
    *("conn", "dag", "macros", "params", "task", "task_instance", "ti", "templates_dict", "test_mode", "try_number"),
    *("inlets", "outlets", "outlet_events", "task_state_store", "asset_state_store", "task_reschedule_count"),
    *("exception", "reason", "expanded_ti_count", "map_index_template"),
}
_TIMES = ("logical_date", "data_interval_start", "data_interval_end", "ts", "ts_nodash", "ts_nodash_with_tz")
_STANDS_FOR = {TOOK_DAY: ("ds", "ds_nodash"), TOOK_TIMES: _TIMES, TOOK_RUN: ("run_id",)}
_FLAGS = dict.fromkeys(KNOWN_CONTEXT_KEYS - _SAME_IN_EACH_RUN, TOOK_RUN) | {
    name: flag for flag, names in _STANDS_FOR.items() for name in names
}
_IN_ENVIRONMENT = re.compile("AIRFLOW_CTX_(?:DAG_RUN_ID|LOGICAL_DATE|EXECUTION_DATE)")


def flags_of(names: Iterable[str]) -> set[int]:
    return {_FLAGS[name] for name in names if name in _FLAGS}


def names_the_run(texts: Iterable[object]) -> bool:
    """Say whether a script or a function may read those of Airflow's environment variables that differ."""
    return any(isinstance(text, str) and _IN_ENVIRONMENT.search(text) for text in texts)


def unseen(code: Code, calls: Iterable[GeneratorCall], pattern: Pattern) -> set[int]:
    """
    Return the flags for the reads that no item would notice.

    :param calls: Of resources and sources, which have the task's own context.
    """
    names = {name for call in calls for name in call.names_from_context()}
    takes_the_run = names_the_run(code.texts) or not names.isdisjoint(("ti", "task_instance"))
    if features.VIRTUALENVS in features.needed_by(pattern.operator_class) and pattern.function:  # It has a copy.
        parameters = inspect.signature(pattern.function).parameters
        takes_the_run |= any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        names |= {*parameters}
    return flags_of(code.words | names) | ({TOOK_RUN} if takes_the_run else set())


def values_for(context: Mapping[str, Any], flags: Iterable[int] = _STANDS_FOR) -> dict[str, str]:
    """Return what must be the same in two runs for a read to have given the same."""
    return {str(flag): " ".join(str(context.get(name)) for name in _STANDS_FOR[flag]) for flag in sorted(flags)}


class WatchedContext(dict[str, Any]):
    """:param note: Is given a flag for each read."""

    __slots__ = ("note",)

    def __init__(self, values: Any, note: Callable[[int], None]) -> None:
        super().__init__(values)
        self.note = note

    def __getitem__(self, name: str) -> Any:
        if name in _FLAGS and is_on_behalf_of_item():
            self.note(_FLAGS[name])
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        if name in _FLAGS and is_on_behalf_of_item():
            self.note(_FLAGS[name])
        return super().get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        if name in _FLAGS and is_on_behalf_of_item():
            self.note(_FLAGS[name])
        return super().pop(name, *default)

    def items(self) -> Any:
        if is_on_behalf_of_item():
            self.note(TOOK_RUN)
        return super().items()

    def values(self) -> Any:
        if is_on_behalf_of_item():
            self.note(TOOK_RUN)
        return super().values()

    def __iter__(self) -> Iterator[str]:
        """With this, Python asks for each value by its name when it unpacks or copies the whole."""
        return super().__iter__()

    def copy(self) -> WatchedContext:
        return WatchedContext(super().items(), self.note)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        self.note(TOOK_RUN)
        return dict, (list(super().items()),)
