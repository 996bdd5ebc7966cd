"""Bringing stored segments into a try: into its ledger and its table of stored outcomes, which number rows alike."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.sdk.xcom_keys import check_key
from taskiter_runner.storage import codec
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.resuming.stored import StoredOutcomes
from taskiter_runner.storage.segments import Segment


def restore(segment: Segment, ledger: Ledger, stored: StoredOutcomes) -> list[Exception]:
    """Return the errors of what can't be had again."""
    try:
        records, values, pushes = segment.decode("records"), segment.decode("values"), segment.decode("pushes")
    except ValueError as error:
        return [error]
    errors = _unreadable(records.filled(values.values), records.filled(pushes.pushes))
    ledger.restore(segment, records.indexes)
    stored.add(records, errors)
    return list(errors.values())


def inherit(block: OutcomeBlock, ledger: Ledger, stored: StoredOutcomes) -> list[Exception]:
    """The same for rows of an earlier run, before any others."""
    errors = _unreadable(block.filled(block.values), block.filled(block.pushes))
    stored.inherited = ledger.append(block).stop
    stored.add(block, errors)
    return list(errors.values())


def withdraw(
    rows: Sequence[int], try_number: int, ledger: Ledger, stored: StoredOutcomes, steps: Collection[str] | None = None
) -> None:
    """Have the items of some rows run again, whole or from some steps on."""
    for some, block in ledger.in_blocks(rows, ("records", "inputs")):
        ledger.append(withdrawal := stored.withdrawal(some, block, try_number, steps))
        stored.add(withdrawal)


def _unreadable(texts: list[str | None], pushed: list[dict[str, str] | None]) -> dict[int, Exception]:
    errors: dict[int, Exception] = {}
    if any(pushed) or codec.needs_serde("".join(filter(None, texts))):
        for position, (text, own) in enumerate(zip(texts, pushed, strict=True)):
            try:
                _check(text or "", own or {})
            except Exception as error:
                errors[position] = error
    return errors


def _check(value: str, pushed: dict[str, str]) -> None:
    for key in pushed:
        check_key(key)  # One that Airflow would refuse could never be published.
    for text in filter(codec.needs_serde, (value, *pushed.values())):
        codec.decode(text)
