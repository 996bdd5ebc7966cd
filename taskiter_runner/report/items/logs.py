"""One item's lines out of its task's log, which is read as a stream."""

from __future__ import annotations

import asyncio
import json
import re
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import msgspec

from taskiter_runner.core.indexes import parse_indexes
from taskiter_runner.report.items.listing import Listing
from taskiter_runner.report.rest import Rest
from taskiter_runner.storage.results.entries import Entry

KEPT_AT_EACH_END = 250
LONGEST_TEXT = 20_000

_FIRST_VALUE = re.compile(r"': (?:'(?P<text>[^'*]+)'|(?P<number>-?\d+)[,}])")
_USUAL_FIELDS = {"event", "timestamp", "level", "logger", "filename", "lineno", "error_detail", "sources"}
_USUAL_FIELDS |= {"ti_id", "dag_id", "run_id", "task_id", "try_number", "map_index"}


class Line(msgspec.Struct):
    timestamp: str | None
    level: str | None
    text: str
    """With any further lines of the message, and its exception."""
    names_item: bool = False
    """In a batch, whether it has the item's key, its label or the first value of its input."""


class ItemLog(msgspec.Struct):
    try_number: int | None = None
    lines: list[Line] = []
    notes: list[str] = []


class Sieve:
    """
    Takes a log's records in order, and keeps the first and the last of one item's.

    :param names: What the item may be called in the lines of its batch. Those that do so are kept too.
    """

    def __init__(self, task: str, index: int, *, is_batched: bool, names: Collection[str] = ()) -> None:
        self._count = 0
        self._mention = (
            re.compile(rf"(?<![\w.-])(?:{'|'.join(map(re.escape, names))})(?![\w-]|\.\d)") if names else None
        )
        self._index = index
        batch = r" \(batch of (?P<size>\d+)(?:\): |, |\) has the items (?P<items>[\d,-]+)$)|" if is_batched else ""
        self._name = re.compile(rf"{re.escape(task)}\[(?P<first>\d+)\](?:{batch}: | (?=\(|failed))")
        self._is_in_batch: dict[range, bool] = {}
        """For the batches that their names say otherwise of. The key is what the name suggests."""
        self._sign = b"[" if is_batched else b"[%d]" % index
        self._follows_own = False
        self._first: dict[int, Line] = {}
        self._mentions: dict[int, Line] = {}
        self._last: deque[tuple[int, Line]] = deque(maxlen=KEPT_AT_EACH_END)

    @property
    def lines(self) -> list[Line]:
        lines, following = [], 0
        for number, line in sorted({**self._first, **self._mentions, **dict(self._last)}.items()):
            if number > following:
                lines.append(Line(None, None, f"({number - following:,} more are in the task's log)"))
            lines.append(line)
            following = number + 1
        return lines

    def add(self, stored: bytes) -> None:
        if not stored or not (self._follows_own or self._sign in stored):
            return
        record = json.loads(stored)
        event = str(record.get("event", ""))
        if named := self._name.match(event):
            self._follows_own = self._is_own(**named.groupdict())
        else:  # A log of plain text has a record for each line of a message, and only the first has a level.
            self._follows_own &= not (record.get("level") or record.get("logger") or event.startswith("::"))
        if self._follows_own:
            self._keep(_line(record, event), event.find("): ") + 1 if named else 0)

    def _keep(self, line: Line, after_name: int) -> None:
        line.names_item = bool(self._mention and self._mention.search(line.text, after_name))
        if len(self._first) < KEPT_AT_EACH_END:
            self._first[self._count] = line
        else:
            self._last.append((self._count, line))
            if line.names_item and len(self._mentions) < KEPT_AT_EACH_END:
                self._mentions[self._count] = line
        self._count += 1

    def _is_own(self, first: str, size: str | None = None, items: str | None = None) -> bool:
        suggested = range(int(first), int(first) + int(size or 1))
        is_suggested = self._index in suggested
        if items and any(self._index in each for each in parse_indexes(items)) != is_suggested:
            self._is_in_batch[suggested] = not is_suggested
        return self._is_in_batch.get(suggested, is_suggested)


async def log_of(rest: Rest, listing: Listing, index: int) -> ItemLog:
    """Return the lines of the try in which it ran. Raises `RestError` for a user who may not read logs."""
    if (items := listing.instance_of(index)) is None:
        return ItemLog()
    report, entry = items.report, await listing.entry(index)
    if entry and entry.run_id:
        return ItemLog(notes=[f"Its lines are in the log of the run {entry.run_id}."])
    log = ItemLog(number := (entry and entry.try_number) or report.try_number)
    ran_at = index if entry is None or entry.ran_at is None else entry.ran_at
    is_batched = bool(report.batch_size) or any(step.batch_size for step in report.steps)
    names = _names_of(entry or Entry(index, "unfinished")) if is_batched else ()
    sieve, seen = Sieve(report.name, ran_at, is_batched=is_batched, names=names), 0
    async for stored in rest.log(items.instance, number):
        sieve.add(stored)
        if (seen := seen + 1) % 500 == 0:
            await asyncio.sleep(0)
    log.lines = sieve.lines
    if report.batch_size:
        log.notes.append("A batch logs under the index of its first item.")
    if ran_at != index:
        log.notes.append(f"In try {number} it had the index {ran_at}.")
    return log


def _names_of(entry: Entry) -> set[str]:
    """Where its input's first value is at hand, that says more than a position, which a batch does not know."""
    value = _FIRST_VALUE.search(entry.preview or "")
    names = entry.own_key, entry.label, (value["text"] or value["number"]) if value else entry.index
    return {str(name) for name in names if name is not None}


def _line(record: dict[str, Any], event: str) -> Line:
    fields = [f"{name}={value}" for name, value in record.items() if name not in _USUAL_FIELDS]
    text = "\n".join([" ".join([event, *fields]), *_traceback(record.get("error_detail") or [])])
    return Line(record.get("timestamp"), record.get("level"), text[:LONGEST_TEXT] + "…" * (len(text) > LONGEST_TEXT))


def _traceback(chain: list[dict[str, Any]]) -> Iterator[str]:
    for error in reversed(chain):
        if frames := error.get("frames", ()):
            yield "Traceback (most recent call last):"
        for frame in frames:
            yield f'  File "{frame.get("filename")}", line {frame.get("lineno")}, in {frame.get("name")}'
        yield f"{error.get('exc_type')}: {error.get('exc_value')}"
        for member in error.get("exceptions") or ():
            yield from _traceback(member)
