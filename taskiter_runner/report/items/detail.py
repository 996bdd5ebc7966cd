"""All that is stored about one item."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

import msgspec

from taskiter_runner.core.keys import is_key
from taskiter_runner.core.outcome_block import INPUT_HAS_SECRET, INPUT_IS_MASKED, VALUE_HAS_SECRET
from taskiter_runner.report.accounts import KeptElsewhere
from taskiter_runner.report.items import values
from taskiter_runner.report.items.listing import Listing
from taskiter_runner.report.items.of_instance import InstanceItems
from taskiter_runner.report.items.row import Row, row_of
from taskiter_runner.report.items.search import Search
from taskiter_runner.report.rest import RestError
from taskiter_runner.report.text import duration
from taskiter_runner.storage.results.entries import Entries, Entry, StepRecord
from taskiter_runner.storage.results.format import ResultUnavailable

By = Literal["index", "key", "label"]

_AMBIGUITIES_NAMED = 10


class Detail(Row):
    """Its ``state`` may also be ``unknown``, where only failures are kept."""

    name: str = ""
    share: int | None = None
    input: str | None = None
    result: str | None = None
    traceback: str | None = None
    steps: dict[str, StepRecord] = msgspec.field(default_factory=dict)
    """The ``error`` of one that has skipped says why."""
    notes: list[str] = msgspec.field(default_factory=list)
    """Among them, why an input or a result is not shown."""


async def detail_of(listing: Listing, index: int) -> Detail:
    if index not in listing.indexes:
        own = listing.indexes
        known = f"its indexes are {own.start} to {own.stop - 1}" if own else "it shows none"
        known = "another share has it" if own.start <= index < own.stop else known
        raise RestError(404, f"The task has no item {index}; {known}.")
    if items := listing.instance_of(index):
        return await items.read(partial(_read, items, index))
    detail = _bare(await listing.entry(index), index, listing.instances[0].report.name)
    detail.notes.append("The share that has this item has no report of this try.")
    return detail


async def index_named(listing: Listing, name: str, by: By | None) -> int:
    """Return the index that a text spells; or else that of the item with this key, or of the one with this label."""
    index = Search(text=name).index
    if by in (None, "index") and index is not None and (by or index in listing.indexes):
        return index
    labelled: list[int] = []
    if by != "index" and name.strip():
        async for rows in listing.all(Search(text=name, is_only_text=True)):
            if by != "label" and (keyed := [row for row in rows if is_key(row.key, name)]):
                return keyed[0].index
            labelled += [row.index for row in rows if by != "key" and row.label == name]
            del labelled[_AMBIGUITIES_NAMED + 1 :]
    if len(labelled) > 1:
        named = ", ".join(map(str, labelled[:_AMBIGUITIES_NAMED])) + " and more" * (len(labelled) > _AMBIGUITIES_NAMED)
        raise RestError(409, f"The items {named} all have the label {name!r}; give an index.")
    if not labelled:
        raise RestError(404, f"No stored item has the {by or 'index, key or label'} {name!r}.")
    return labelled[0]


def _bare(entry: Entry | None, index: int, task: str) -> Detail:
    known = entry or Entry(index, "unfinished")
    detail = Detail(**msgspec.structs.asdict(row_of(known)), name=known.name_in(task))
    detail.state = detail.state if entry else "unknown"
    return detail


def _read(items: InstanceItems, index: int, entries: Entries) -> Detail:
    report = items.report
    detail = _bare(entry := items.entry(entries, index), index, report.name)
    detail.share = items.instance["map_index"] if report.size != report.total else None
    if entry is None:
        detail.notes.append(f"It is not among the failures of try {report.try_number}, and only those are stored.")
    elif entry.state == "unfinished":
        detail.state, detail.traceback = items.row_of(entry).state, str(entry.fault) if entry.fault else None
        detail.notes.append(_why_unfinished(items, index, detail.state))
    else:
        _add_outcome(detail, entry, items, entries)
        if entry.run_id:
            verdict = "It does not run if its input is the same." if report.counts.unchecked else "It is unchanged."
            detail.notes.append(f"{verdict} This is its outcome from the run {entry.run_id}.")
        elif (number := entry.try_number) and number < report.try_number:
            verdict = (
                "keeps that outcome if its input is the same" if report.counts.unchecked else "has kept that outcome"
            )
            detail.notes.append(f"It ran in try {number}, and try {report.try_number} {verdict}.")
        if detail.steps:
            detail.notes.append("Its own time includes its waits between the steps.")
        if report.batch_size:
            detail.notes.append("Its time and attempts are those of its batch.")
    return detail


def _why_unfinished(items: InstanceItems, index: int, state: str) -> str:
    if state == "running":
        seconds = next((each.seconds for each in items.report.longest_running if each.index == index), None)
        return f"At the last report it {'was running' if seconds is None else f'had run for {duration(seconds)}'}."
    if state == "retrying":
        return f"At the last report its next attempt was due in {duration(items.unfinished[index].retry_in or 0)}."
    return "No outcome is stored for it" + (" so far." if items.is_behind else ".")


def _add_outcome(detail: Detail, entry: Entry, items: InstanceItems, entries: Entries) -> None:
    detail.steps = {row.name: replace(entry.steps[row.name], error=row.error) for row in entry.step_rows or ()}
    if fault := entry.fault:
        detail.traceback = msgspec.structs.replace(fault, message=fault.long_message or fault.message).traceback
    elif entry.state == "failed":
        detail.notes.append("It is beyond the failures whose errors are stored.")
    if items.has_only_failures:
        return
    shown = partial(_shown, detail, entry, items.report.most_searched)
    notes = len(detail.notes)
    detail.input = shown("input", entries.input_of)
    if entry.preview and not detail.input and len(detail.notes) == notes:
        detail.notes.append('Only a preview of its input is kept. ItemPolicy(keep_inputs="all") keeps the whole.')
    detail.result = shown("value", entries.value_of)
    if detail.input and entry.has(INPUT_IS_MASKED):
        detail.notes.append("A secret in its input is masked.")


def _shown(detail: Detail, entry: Entry, searched: int, part: str, read: Callable[[Entry], str | None]) -> str | None:
    reason = "it holds a secret"
    if not entry.has(VALUE_HAS_SECRET if part == "value" else INPUT_HAS_SECRET):
        try:
            return (
                None
                if (stored := read(entry)) is None
                else values.as_text(stored, searched if part == "value" else None)
            )
        except ValueError as error:
            reason = str(error)
        except ResultUnavailable as error:
            if not isinstance(error.__cause__, KeptElsewhere):
                raise
            reason = str(error.__cause__)
    detail.notes.append(f"Its {'result' if part == 'value' else part} is not shown: {reason}.")
    return None
