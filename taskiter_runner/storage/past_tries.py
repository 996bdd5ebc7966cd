"""
What stays of a try, for after a retry or a clear has removed its XComs.

It is in the task state store, which keeps the last `TRIES` of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import msgspec

from taskiter_runner.storage.legacy import past_tries as legacy
from taskiter_runner.storage.results import pieces
from taskiter_runner.storage.results.entries import Entry
from taskiter_runner.storage.results.format import Link
from taskiter_runner.storage.results.reader import PartReader

VERSION = 2
TRIES = 5
MOST_FAILURES = 10_000
FIELDS = ("version", "try_number")
"""These stay readable when the rest is packed."""


class PastTry(msgspec.Struct):
    version: int
    try_number: int
    report: Any
    failures: list[Link]
    """The records of the first `MOST_FAILURES`, inline."""

    def failed_entries(self) -> Iterator[Entry]:
        return (
            entry for block in PartReader(self.failures, lambda *_: None, "records") for entry in Entry.all_in(block)
        )


def keys_of(try_number: int) -> tuple[str, str]:
    """Return where it is once the try has ended, and where it is until then. A late write can't mix the two up."""
    return f"taskiter.try-{try_number % TRIES}", f"taskiter.live-try-{try_number % TRIES}"


def keys_to_read(try_number: int) -> tuple[str, ...]:
    return *keys_of(try_number), legacy.KEY


def read(whole: Any) -> PastTry:
    """Raises `ValueError`."""
    if legacy.is_one(whole):
        number, report, failures = legacy.past_try(whole)
        return PastTry(VERSION, number, report, pieces.inline_links("", failures, "records"))
    if (version := whole.get("version") if isinstance(whole, dict) else None) != VERSION:
        raise ValueError(f"it has format version {version}; upgrade airflow-taskiter")
    return msgspec.convert(whole, PastTry)
