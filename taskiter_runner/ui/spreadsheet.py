"""The failed items as CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import AsyncIterator, Iterable

from taskiter_runner.report.items.listing import Listing, Row
from taskiter_runner.report.items.search import Search

_COLUMNS = ("index", "label", "error", "message", "attempts", "seconds", "key")


async def failures_as_csv(listing: Listing, *, for_people: bool) -> AsyncIterator[str]:
    """:param for_people: Adds the keys, and the byte order mark without which Excel misreads all but ASCII."""
    width = len(_COLUMNS) - (not for_people)
    yield "\ufeff" * for_people + _lines([_COLUMNS[:width]])
    async for rows in listing.all(Search("failed")):
        yield _lines(_cells(row)[:width] for row in rows)


def _cells(row: Row) -> list[object]:
    texts = map(_inert, (row.label, row.error_type, row.error_message))
    return [row.index, *texts, row.attempts, row.seconds, _inert(row.key)]


def _inert(value: object) -> object:
    """Keep a spreadsheet from taking text for a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def _lines(rows: Iterable[Iterable[object]]) -> str:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()
