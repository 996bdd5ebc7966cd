"""One item as a list shows it."""

from __future__ import annotations

import msgspec

from taskiter_runner.core.keys import Key
from taskiter_runner.storage.results.entries import Entry


class Row(msgspec.Struct, kw_only=True):
    index: int
    state: str
    """
    That of its record, or ``unchanged`` if that is from an earlier run. One that has none may also be ``running``, or
    ``retrying`` while it waits for a retry.
    """
    key: Key | None
    label: str | None
    preview: str | None
    error_type: str | None
    error_message: str | None
    step: str | None
    """In a group, the one that failed."""
    reason: str | None
    """Why it was skipped."""
    attempts: int | None
    seconds: float | None
    try_number: int | None
    """The try in which it ran."""
    run_id: str | None
    """The Dag run of that try, if it is an earlier one."""


def row_of(entry: Entry) -> Row:
    return Row(
        index=entry.index,
        state="unchanged" if entry.run_id else entry.state,
        key=entry.own_key,
        label=entry.label,
        preview=entry.preview,
        error_type=entry.fault.type if entry.fault else None,
        error_message=entry.fault.message if entry.fault else None,
        step=entry.fault.step if entry.fault else None,
        reason=entry.reason,
        attempts=entry.attempts,
        seconds=entry.seconds,
        try_number=entry.try_number,
        run_id=entry.run_id,
    )
