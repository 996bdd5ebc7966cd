"""Writes the report straight to the metadata database, past any XCom or state backend, where REST can read it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Literal

import msgspec

from taskiter_runner.core import packing
from taskiter_runner.report import ABSENCE_KEY, KEY, history
from taskiter_runner.report.format import PACKED_FIELDS, Absence
from taskiter_runner.sdk import state, xcoms
from taskiter_runner.storage.keys import final_key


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


def write_history(ti: Any, report: Any, failures: str) -> None:
    past = msgspec.structs.asdict(history.PastTry(history.VERSION, ti.try_number, report, failures))
    final, live = history.keys_of(ti.try_number)
    for key, piece in packing.keyed_pieces(live if report["state"] == "running" else final, past, keep=history.FIELDS):
        state.set_in_database(ti, key, piece)


def _pieces(key: str, report: Any) -> list[tuple[str, Any]]:
    pieces = packing.keyed_pieces(key, report, keep=report.keys() - PACKED_FIELDS)
    if len(pieces) > 1 and report["state"] == "running" and (failures := report["failures"]):
        # The next live report would overwrite the further pieces under a reader.
        cut = sorted({*report["cut"], "failures"})
        return _pieces(key, {**report, "failures": failures[: len(failures) // 2], "cut": cut})
    return pieces
