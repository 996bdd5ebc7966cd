"""
Rows as lines of text.

A row is ``index fingerprint value``, then for each pushed XCom a tab, its key, a tab and its value. Asset events are
under the key ``0``. From release 0.2.0, after a unit separator comes its note, and after another its input.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import msgspec

from taskiter_runner.core import outcome_block as rows
from taskiter_runner.core.outcome_block import OutcomeBlock

_STATES = {".": rows.SUCCESS, "-": rows.SKIPPED, "!": rows.FAILED, "?": rows.WITHDRAWN}
_NOTE = ("tries", "attempts", "microseconds", "previews", "keys", "labels", "faults", "secret_in", "ran_at")
_SECRETS = {"value": rows.VALUE_HAS_SECRET, "input": rows.INPUT_HAS_SECRET}


def block_of_lines(text: str) -> OutcomeBlock:
    return block_of(map(_row, text.split("\n")[:-1]))


def record(index: int, state: int, fingerprint: str, note: str) -> dict[str, Any]:
    """Return a row's fields by the names of their columns."""
    fields = dict(zip(_NOTE, json.loads(note) if note else (), strict=False))
    flags = sum(_SECRETS[each] for each in fields.pop("secret_in", None) or ())
    return fields | {"indexes": index, "states": state, "fingerprints": int(fingerprint, 16), "flags": flags or None}


def block_of(found: Iterable[dict[str, Any]]) -> OutcomeBlock:
    found = list(found)
    names = {"indexes"} | {name for row in found for name, value in row.items() if value is not None}
    return msgspec.convert({name: [row.get(name) for row in found] for name in names}, OutcomeBlock)


def _row(line: str) -> dict[str, Any]:
    body, note, arguments = (*line.split("\x1f"), "", "")[:3]
    index, fingerprint, rest = body.split(" ", 2)
    value, *extras = rest.split("\t")
    pairs = dict(zip(extras[::2], extras[1::2], strict=True))
    row = record(int(index), _STATES.get(value, rows.SUCCESS), fingerprint, note)
    row |= {"values": None if value in _STATES else value, "inputs": arguments or None, "assets": pairs.pop("0", None)}
    if pairs:
        row["pushes"] = {json.loads(key): text for key, text in pairs.items()}
        row["flags"] = (row["flags"] or 0) | rows.HAS_PUSHES
    return row
