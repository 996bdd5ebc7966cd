"""The failed items as files: CSV for people, and JSON lines with every text as it is."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import AsyncIterator, Iterable

import msgspec

from taskiter_runner.report.items.listing import Listing
from taskiter_runner.report.items.row import Row
from taskiter_runner.report.items.search import Search
from taskiter_runner.report.text import plural
from taskiter_runner.storage.past_tries import MOST_FAILURES

_COLUMNS = ("index", "label", "error", "message", "attempts", "seconds", "key", "note")
_FOR_PROGRAMS = 6
# Where the separator is a semicolon or a tab, a cell or a row may begin in the middle of ours.
_FORMULA = re.compile(r"""(?: ^ | (?<=[;\t\r\n]) ) (?= [\s"]* [-=+@\uff0b\uff0d\uff1d\uff20] )""", re.VERBOSE)
_NUMBER = re.compile(r"-[1-9]\d{0,14}|-\d{1,7}\.\d{0,6}[1-9]", re.ASCII)
"""A spreadsheet shows it just as it is."""
_NOT_KEPT = f"(not kept: a try that has no records keeps the errors of its first {MOST_FAILURES:,} failures at most)"


async def failures_as_csv(listing: Listing, *, for_people: bool) -> AsyncIterator[str]:
    """:param for_people: Adds keys, notes, and the byte order mark without which Excel misreads all but ASCII."""
    width, listed = len(_COLUMNS) if for_people else _FOR_PROGRAMS, 0
    yield "\ufeff" * for_people + _lines([_COLUMNS[:width]])
    async for rows in listing.all(Search("failed")):
        listed += len(rows)
        yield _lines(_cells(row)[:width] for row in rows)
    if (unlisted := sum(each.report.counts.failed for each in listing.instances) - listed) > 0:
        said = f"(not kept: {plural(unlisted, 'more item')} failed, and the try was cut off before it stored which)"
        yield _lines([["", "", "", said, *[""] * (width - 4)]])


async def failures_as_json_lines(listing: Listing) -> AsyncIterator[bytes]:
    async for rows in listing.all(Search("failed")):
        yield msgspec.json.Encoder().encode_lines(rows)


def _cells(row: Row) -> list[object]:
    message = row.error_message if row.error_type else _NOT_KEPT
    texts = {"label": row.label, "error": row.error_type, "message": message, "key": row.key}
    cells = {name: _inert(text) for name, text in texts.items()}
    changed = [name for name in texts if cells[name] != texts[name]]
    note = f"An apostrophe was added to the {' and the '.join(changed)}, so that no formula runs" if changed else ""
    return [row.index, cells["label"], cells["error"], cells["message"], row.attempts, row.seconds, cells["key"], note]


def _inert(value: object) -> object:
    """Keep a spreadsheet from taking text for a formula."""
    return _FORMULA.sub("'", value) if isinstance(value, str) and not _NUMBER.fullmatch(value) else value


def _lines(rows: Iterable[Iterable[object]]) -> str:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()
