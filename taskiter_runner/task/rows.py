"""Making the rows of calls that have ended: outcomes go in, and one block comes out."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, groupby
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from taskiter_runner.core.block import Block
from taskiter_runner.core.outcome import FailedItem, Fault, Outcome
from taskiter_runner.core.outcome_block import (
    FAILED,
    HAS_PUSHES,
    OWES_CALLBACK,
    OWES_FLUSH,
    SKIPPED,
    SUCCESS,
    UNFINISHED,
    OutcomeBlock,
)
from taskiter_runner.engine.item_outcomes import Progress
from taskiter_runner.items import previews
from taskiter_runner.items.builder import Builder
from taskiter_runner.sdk.faults import fault_of
from taskiter_runner.sdk.masking import ERROR_LENGTH, masked
from taskiter_runner.task.followups import Followup

_INDEX, _POSITIONS = attrgetter("slice.index"), attrgetter("slice.positions")
_VALUES, _ATTEMPTS, _MICROSECONDS, _HAS_PARTICULARS = map(
    attrgetter, ("values", "attempts", "microseconds", "has_particulars")
)
_OF_STEPS = [attrgetter(name) for name in ("steps", "pushed", "assets")]


class Ended(NamedTuple):
    rows: OutcomeBlock
    failures: list[FailedItem]
    followups: list[Followup]


class RowMaker:
    """For one thread at a time."""

    def __init__(self, builder: Builder) -> None:
        self._labels = builder.labels
        self._try_number = builder.parent.ti.try_number
        self._is_group = builder.parent.recipe.group is not None
        self._keep_inputs = builder.parent.policy.keep_inputs
        self._has_source = builder.parent.recipe.inputs.source is not None

    def rows_of(self, outcomes: Sequence[Outcome]) -> Ended:
        ended = Ended(OutcomeBlock([]), [], [])
        by_block = groupby(sorted(outcomes, key=_INDEX), key=lambda outcome: id(outcome.slice.block))
        return ended._replace(rows=OutcomeBlock.joined([self._of_one_block(list(each), ended) for _, each in by_block]))

    def of_progress(self, all_progress: Sequence[Progress]) -> OutcomeBlock:
        """Return the rows of a group's items that are in flight."""
        items = Block.joined([each.item.block.take(each.item.positions) for each in all_progress])
        rows = self._about(items, UNFINISHED)
        rows.labels = self._labels_of(items, [])
        rows.steps, rows.pushes = (
            [tuple(each.steps) for each in all_progress],
            [each.pushes or None for each in all_progress],
        )
        if self._has_source and self._keep_inputs != "none":  # It may not give them again.
            rows.inputs = [*map(previews.encoded_input, items.arguments)]
        return rows

    def _about(self, items: Block, state: int) -> OutcomeBlock:
        """Return rows that say which items they are for."""
        rows = OutcomeBlock(items.indexes, [state] * len(items), keys=items.keys, tries=[self._try_number] * len(items))
        is_whole = bool(items.previews) and all(items.previews)
        if self._keep_inputs != "none":
            rows.previews = items.previews if is_whole else [*previews.previews(items.arguments)]
        if items.of_arguments != items.fingerprints:
            rows.fingerprints, rows.of_arguments = [*items.fingerprints], [*items.of_arguments]
        elif not (is_whole and set(map(len, items.arguments)) == {1}):
            rows.fingerprints = [*items.fingerprints]
        return rows

    def _of_one_block(self, outcomes: list[Outcome], ended: Ended) -> OutcomeBlock:
        positions = list(chain.from_iterable(map(_POSITIONS, outcomes)))
        is_run = positions == list(run := range(positions[0], positions[-1] + 1))
        items = outcomes[0].slice.block.take(run if is_run else positions)
        calls = outcomes if len(outcomes) == len(items) else [each for each in outcomes for _ in each.values]
        rows = self._about(items, SUCCESS)
        rows.values = list(chain.from_iterable(map(_VALUES, outcomes)))
        rows.attempts, rows.microseconds = list(map(_ATTEMPTS, calls)), list(map(_MICROSECONDS, calls))
        rows.labels = self._labels_of(items, calls)
        if self._keep_inputs == "all":
            rows.inputs = [*map(previews.encoded_input, items.arguments)]
        if self._is_group:  # What its steps have left stands however the item has ended.
            rows.steps, rows.pushes, rows.assets = (list(map(column, outcomes)) for column in _OF_STEPS)
            rows.flags = [HAS_PUSHES if pushed else None for pushed in rows.pushes]
        elif any(items.took):
            rows.flags = [flags or None for flags in items.took]
        first = 0
        for each in outcomes if any(map(_HAS_PARTICULARS, outcomes)) else ():
            if each.has_particulars:
                self._add_particulars(each, first, items, ended._replace(rows=rows))
            first += len(each.values)
        return rows

    def _labels_of(self, items: Block, calls: list[Outcome]) -> list[str | None]:
        labels = self._labels
        if labels.needs_context:
            of_calls = {id(each): each.task.label for each in {id(each): each for each in calls}.values()}
            return [of_calls[id(each)] for each in calls]
        return [labels.of(arguments, None, None) for arguments in items.arguments] if labels.are_own else items.labels

    def _add_particulars(self, outcome: Outcome, first: int, items: Block, ended: Ended) -> None:
        """:param first: The position of its first item."""
        rows, errors, size, holder = ended.rows, outcome.errors or {}, len(outcome.values), outcome.holder
        is_bound = (
            holder is not None and outcome.slice.is_batch and (outcome.pushed or (outcome.has_followup and not errors))
        )
        faults: dict[int, Fault] = {}
        for offset, at in enumerate(range(first, first + size)):
            if (error := errors.get(offset)) is not None:
                fault = faults[id(error)] = faults.get(id(error)) or fault_of(error)
                fault = replace(fault, step=outcome.failed_step) if outcome.failed_step else fault
                rows.states[at] = FAILED
                rows.put("faults", at, fault)
                label = label_of_failure(rows.labels[at] if rows.labels else None, fault)
                ended.failures.append(
                    FailedItem(rows.indexes[at], label, fault, outcome.microseconds / 1e6, outcome.attempts, error)
                )
            else:
                self._add_finished(outcome, offset, at, rows, is_holder=offset == holder)
            if is_bound:
                rows.put("calls", at, (rows.indexes[first + (holder or 0)], size))
            # A retry runs the whole call again, by when the source may no longer give the items that succeeded.
            is_needed = rows.states[at] != SUCCESS or (is_bound and errors and self._has_source)
            if is_needed and self._keep_inputs == "failed":
                rows.put("inputs", at, previews.encoded_input(items.arguments[at]))
        if outcome.has_followup:
            followed = min(errors) if errors else holder or 0
            ended.followups.append(
                Followup(
                    outcome.followed or outcome.task,
                    rows.indexes[first + followed],
                    outcome.state,
                    errors.get(followed),
                )
            )
            if not errors:
                rows.flag(first + followed, OWES_CALLBACK)

    def _add_finished(self, outcome: Outcome, offset: int, at: int, rows: OutcomeBlock, *, is_holder: bool) -> None:
        if outcome.skips and offset in outcome.skips:
            rows.states[at] = SKIPPED
            rows.put("reasons", at, masked(outcome.skips[offset], ERROR_LENGTH) or None)
        elif outcome.assets:
            rows.put("assets", at, outcome.assets)
        if pushed := ((outcome.pushed or {}) if is_holder else {}) | (outcome.outputs or {}).get(offset, {}):
            rows.put("pushes", at, pushed)
            rows.flag(at, HAS_PUSHES)
        if outcome.is_unflushed:
            rows.flag(at, OWES_FLUSH)


def label_of_failure(label: str | None, fault: Fault | None) -> str | None:
    return ", ".join(filter(None, [label, f"step {fault.step}"])) if fault and fault.step else label
