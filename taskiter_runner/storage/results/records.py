"""`ItemRecord`, and the lazy sequence of them."""

from __future__ import annotations

import json
from array import array
from bisect import bisect_right
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Generic, TypeVar

from airflow.sdk import serde

from taskiter_runner.core.keys import Origin
from taskiter_runner.core.outcome_block import INPUT_IS_MASKED
from taskiter_runner.sdk import xcoms
from taskiter_runner.storage import codec
from taskiter_runner.storage.results.entries import AnyState, Entries, Entry, RecordState, StepRecord
from taskiter_runner.storage.results.sequence import StoredSequence

T = TypeVar("T", covariant=True)

_AWAITED_AT_ONCE = 100


@dataclass(frozen=True)
class ItemRecord(Generic[T]):
    """All that is stored about one item. What is not known or not kept is None."""

    __module__ = "taskiter_runner"  # Stored values name the class by this path.

    index: int
    key: str | int
    """From ``ItemPolicy.key``; else the key of the item that it came from; else its index."""
    label: str | None
    state: AnyState
    value: T | None
    input: dict[str, Any] | None
    """The item's own arguments, as far as ``ItemPolicy.keep_inputs`` keeps them."""
    error: str | None
    attempts: int | None
    seconds: float | None
    """How long its last attempt took."""
    try_number: int | None
    """The try of the task in which it ran."""
    input_is_masked: bool = False
    """Whether `input` has ``***`` in place of a secret, and so is not what the item was given."""
    step: str | None = None
    """In a group, the step whose `error` that is."""
    steps: dict[str, StepRecord] = field(default_factory=dict)
    """By name, each after those that it follows."""
    fresh: bool = True
    """Whether it has run since its readers last succeeded. If not, it is unchanged, unfinished or removed."""
    run_id: str | None = None
    """The Dag run in which it ran, if that is an earlier one."""

    def __post_init__(self) -> None:
        for name, step in self.steps.items():
            if isinstance(step, dict):  # Airflow's serde has made it one.
                self.steps[name] = StepRecord(**step)


class Records(StoredSequence[ItemRecord[T]]):
    """
    The records in one state, or all, in index order.

    :param passes: One, but for a task in a loop or in a mapped task group that is read from outside.
    :param but: The indexes to leave out, of one pass whose items are all in the state.
    """

    def __init__(
        self,
        task_id: str,
        passes: Sequence[Entries],
        state: AnyState | None,
        error: str | None = None,
        fresh: bool | None = None,
        but: Collection[int] = (),
    ) -> None:
        self.error = error
        """Why the task failed or was stopped, if that is no item's doing: its source, a resource, its timeout."""
        self._task_id = task_id
        self._passes = passes
        self._shown = state
        self._state: RecordState | None = "success" if state == "removed" else state
        self._chosen = None if fresh is None else [each.indexes_of(self._state, fresh=fresh) for each in passes]
        if but:
            self._chosen = [array("i", (at for at in range(passes[0].count(None)) if at not in but))]
        counts = (each.count(self._state) for each in passes) if self._chosen is None else map(len, self._chosen)
        self._starts = list(accumulate(counts, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[ItemRecord[T]]:
        if self._chosen is not None:
            return map(self._at, range(len(self)))
        return (_record(entries, entry, self._shown) for entries in self._passes for entry in entries.all(self._state))

    async def __aiter__(self) -> AsyncIterator[ItemRecord[T]]:
        for start in range(0, len(self), _AWAITED_AT_ONCE):
            for record in await xcoms.awaited(lambda at=start: self[at : at + _AWAITED_AT_ONCE]):
                yield record

    def __repr__(self) -> str:
        return f"<{len(self):,} {f'{self._shown} ' if self._shown else ''}records of {self._task_id}>"

    def _at(self, position: int) -> ItemRecord[T]:
        number = bisect_right(self._starts, position) - 1
        return _record(self._passes[number], self._entry(number, position - self._starts[number]), self._shown)

    def _entry(self, number: int, position: int) -> Entry:
        entries = self._passes[number]
        return entries.at(self._state, position) if self._chosen is None else entries.of(self._chosen[number][position])

    def _origins(self) -> Callable[[int], Origin] | None:
        if len(self._passes) != 1:  # Their keys would repeat.
            return None
        return lambda position: self._entry(0, position).origin


def _record(entries: Entries, entry: Entry, state: AnyState | None) -> ItemRecord[Any]:
    value, arguments = entries.value_of(entry), entries.input_of(entry)
    return ItemRecord(
        index=entry.index,
        key=entry.key,
        label=entry.label,
        state=state or entry.state,
        value=None if value is None else codec.decode(value),
        input=None if arguments is None else {name: _argument(each) for name, each in json.loads(arguments).items()},
        error=None if entry.fault is None else str(entry.fault),
        attempts=entry.attempts,
        seconds=entry.seconds,
        try_number=entry.try_number,
        input_is_masked=entry.has(INPUT_IS_MASKED),
        step=entry.fault.step if entry.fault else None,
        steps=entry.steps if entry.step_rows else {},
        fresh=entry.is_fresh and state != "removed",
        run_id=entry.run_id,
    )


def _argument(serialized: Any) -> Any:
    try:
        return serde.deserialize(serialized)
    except Exception as error:  # One input of a class that is not allowed must not hide the other failures.
        return f"(can't be read: {error})"


def _passed_on(records: Records[Any]) -> tuple[Any, str, int, bool]:
    return list(records), "builtins.tuple", 1, True


xcoms.register_serializer(f"{Records.__module__}.{Records.__qualname__}", _passed_on)
