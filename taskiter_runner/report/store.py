"""Writes the report straight to the metadata database, past any XCom or state backend, where REST can read it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Literal

import msgspec

from taskiter_runner.core import packing
from taskiter_runner.report import ABSENCE_KEY, KEY, history
from taskiter_runner.report.format import PACKED_FIELDS, Absence
from taskiter_runner.sdk import state, xcoms


def write(ti: Any, report: Any) -> None:
    """Store an encoded report for the task instance."""
    for key, piece in _pieces(report):
        xcoms.put_stored(ti, key, piece)


def write_absence(ti: Any, reason: Literal["empty", "early"]) -> None:
    with suppress(Exception):  # It only lets the tab say more.
        xcoms.put_stored(ti, ABSENCE_KEY, msgspec.to_builtins(Absence(str(ti.id), reason)))


def write_history(ti: Any, report: Any, failures: str) -> None:
    past = msgspec.structs.asdict(history.PastTry(history.VERSION, ti.try_number, report, failures))
    for key, piece in packing.keyed_pieces(history.key_of(ti.try_number), past, keep=history.FIELDS):
        state.set_in_database(ti, key, piece)


def _pieces(report: Any) -> list[tuple[str, Any]]:
    pieces = packing.keyed_pieces(KEY, report, keep=report.keys() - PACKED_FIELDS)
    if len(pieces) > 1 and report["state"] == "running" and (failures := report["failures"]):
        # The next live report would overwrite the further pieces under a reader.
        cut = sorted({*report["cut"], "failures"})
        return _pieces({**report, "failures": failures[: len(failures) // 2], "cut": cut})
    return pieces
