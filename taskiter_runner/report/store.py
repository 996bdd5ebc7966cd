"""Writes the report straight to the metadata database, past any XCom or state backend, where REST can read it."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

import msgspec

from taskiter_runner.core import packing
from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.report import ABSENCE_KEY, KEY
from taskiter_runner.report.format import PACKED_FIELDS, Absence
from taskiter_runner.sdk import state, xcoms
from taskiter_runner.storage import past_tries
from taskiter_runner.storage.keys import final_key
from taskiter_runner.storage.results.format import to_stored
from taskiter_runner.storage.results.pieces import inline_links


def write(ti: Any, report: Any) -> None:
    """Store an encoded report for the task instance."""
    if report["state"] == "running":
        pieces = _pieces(KEY, report)
    else:  # A live report that lands late overwrites only the second copy.
        pieces = _pieces(final_key(KEY, ti.try_number), report)
        pieces.append((KEY, pieces[-1][1]))
    for key, piece in pieces:
        xcoms.put_stored(ti, key, piece)


def write_absence(ti: Any, reason: Literal["empty", "early"], error: str | None = None) -> None:
    with suppress(Exception):  # It only lets the tab and the records say more.
        xcoms.put_stored(ti, ABSENCE_KEY, msgspec.to_builtins(Absence(str(ti.id), reason, error)))


def write_history(ti: Any, report: Any, failures: Iterable[OutcomeBlock]) -> None:
    links, room = [], past_tries.MOST_FAILURES
    for block in failures:
        first = block.cut(0, room)
        first.faults = [fault and msgspec.structs.replace(fault, long_message=None) for fault in first.faults]
        links += inline_links(ti.task_id, first, "records")
        if (room := room - len(block)) <= 0:
            break
    past = to_stored(past_tries.PastTry(past_tries.VERSION, ti.try_number, report, links))
    final, live = past_tries.keys_of(ti.try_number)
    for key, piece in packing.keyed_pieces(
        live if report["state"] == "running" else final, past, keep=past_tries.FIELDS
    ):
        state.set_in_database(ti, key, piece)


def _pieces(key: str, report: Any) -> list[tuple[str, Any]]:
    pieces = packing.keyed_pieces(key, report, keep=report.keys() - PACKED_FIELDS)
    if len(pieces) > 1 and report["state"] == "running" and (failures := report["failures"]):
        # The next live report would overwrite the further pieces under a reader.
        cut = sorted({*report["cut"], "failures"})
        return _pieces(key, {**report, "failures": failures[: len(failures) // 2], "cut": cut})
    return pieces
