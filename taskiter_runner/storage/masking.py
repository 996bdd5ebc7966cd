"""
Rows as they may be stored. They are masked as they leave the ledger, since a task learns secrets while it runs.

A value is the user's XCom, and stays as it is. Its note says that it holds a secret, so that it is not shown.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from taskiter_runner.core.item import is_policy_key
from taskiter_runner.core.outcome import Fault
from taskiter_runner.sdk.masking import holds_a_secret, masked_key, without_secrets
from taskiter_runner.storage import notes, rows

_ESCAPES = re.compile(r'(?:\\u[0-9a-f]{4}|\\["\\bfnrt])+')
_MOST_SEARCHED = notes.MOST_SHOWN_BYTES + 40  # A row begins with an index and a fingerprint.


def masked_rows(found: Sequence[str]) -> Sequence[str]:
    searched = found if max(map(len, found), default=0) <= _MOST_SEARCHED else list(map(_shortened, found))
    if not _shows_a_secret("\n".join(searched)):
        return found
    return [_masked_row(row) if _shows_a_secret(text) else row for row, text in zip(found, searched, strict=True)]


def _shortened(row: str) -> str:
    body, _, ending = row.partition(rows.SEPARATOR)
    return body[:_MOST_SEARCHED] + ending


def _masked_row(row: str) -> str:
    note, arguments = notes.decode(rows.note_in(row)), rows.input_in(row)
    note.preview, note.label = _masked(note.preview), _masked(note.label)
    if is_policy_key(note.key):
        note.key = masked_key(note.key)
    if fault := note.fault:
        note.fault = Fault(fault.type, *map(_masked, (fault.message, fault.where, fault.frames)))
    if _shows_a_secret(rows.read(row)[2][:_MOST_SEARCHED]):
        note.secret_in = sorted({"value", *(note.secret_in or ())})
    if _shows_a_secret(arguments):
        whole = json.loads(arguments)
        if (hidden := {name: _masked(value) for name, value in whole.items()}) != whole:
            arguments, note.input_is_masked = json.dumps(hidden, separators=(",", ":")), True
    return rows.SEPARATOR.join(filter(None, [row.partition(rows.SEPARATOR)[0], *notes.encode([note]), arguments]))


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {_masked(name): _masked(member) for name, member in value.items()}
    if isinstance(value, list):
        return list(map(_masked, value))
    return without_secrets(str(value)) if value is not None and holds_a_secret(str(value)) else value


def _shows_a_secret(text: str) -> bool:
    return holds_a_secret(_ESCAPES.sub(lambda match: json.loads(f'"{match[0]}"'), text) if "\\" in text else text)
