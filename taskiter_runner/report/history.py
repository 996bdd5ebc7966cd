"""
What stays of a try that had failures or did not succeed, for after a retry or a clear has removed its XComs.

It is in the task state store, which keeps the last `TRIES` of them. docs/formats.md describes it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from taskiter_runner.report.format import Report, UnreadableReport, decode
from taskiter_runner.storage import notes
from taskiter_runner.storage.results.entries import Entry

VERSION = 1
TRIES = 5
MOST_FAILURES = 10_000
FIELDS = ("version", "try_number")
"""These stay readable when the rest is packed."""


class PastTry(msgspec.Struct):
    version: int
    try_number: int
    report: Any
    failures: str
    """For each of the first `MOST_FAILURES`, a line with its index, a space and its note."""

    def read_report(self) -> Report:
        return decode(self.report)

    def failed_entries(self) -> Iterator[Entry]:
        for line in self.failures.splitlines():
            index, _, note = line.partition(" ")
            yield Entry(int(index), "failed", notes.decode(note))


def keys_of(try_number: int) -> tuple[str, str]:
    """Return where it is once the try has ended, and where it is until then. A late write can't mix the two up."""
    return f"taskiter.try-{try_number % TRIES}", f"taskiter.live-try-{try_number % TRIES}"


def read(whole: Any) -> PastTry:
    try:
        if (past := msgspec.convert(whole, PastTry)).version != VERSION:
            raise ValueError(f"it has format version {past.version}; upgrade airflow-taskiter")
    except ValueError as error:
        raise UnreadableReport(f"What is stored of an earlier try can't be read: {error}") from None
    return past
