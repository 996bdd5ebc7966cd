"""
The one account of an item, as a line of text. The ledger and the checkpoints are made of these rows, and results and
records are their columns. docs/formats.md describes the form.

A row is ``index fingerprint value``, then for each pushed XCom a tab, its key, a tab and its value. Asset events are
under the key ``0``. After a unit separator comes its note, and after another its input. All of these are ASCII JSON,
which holds no control character.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from taskiter_runner.core.outcome import State
from taskiter_runner.storage import codec, notes

SKIPPED = "-"
NO_VALUE = "."
FAILED = "!"
WITHDRAWN = "?"
"""The item is to run again, whatever an earlier row says."""
UNFINISHED = "~"
"""A source has given the item, and it has no outcome yet."""
CALLED_BACK = "+"
"""The callback that the item's earlier row owes has run."""
MARKS = (SKIPPED, NO_VALUE, FAILED, WITHDRAWN)
MARK_OF: dict[State, str] = {"success": NO_VALUE, "skipped": SKIPPED, "failed": FAILED}
SEPARATOR = "\x1f"
_ASSETS = "0"


class Columns(NamedTuple):
    fingerprints: Sequence[str]
    values: Sequence[str]
    extras: Sequence[str]
    notes: Sequence[str]
    inputs: Sequence[str]


def write(index: int, fingerprint: int, value: str, pushed: dict[str, str] | None, assets: Any = None) -> str:
    row = f"{index} {fingerprint:x} {value}"
    if pushed:
        row += "".join(f"\t{json.dumps(key)}\t{text}" for key, text in pushed.items())
    return with_assets(row, json.dumps(assets, separators=(",", ":"))) if assets else row


def read(row: str) -> tuple[int, int, str, str]:
    """Return the index, the fingerprint, the value and the extras, which `pushed_in` and `assets_in` can read."""
    index, fingerprint, rest = row.partition(SEPARATOR)[0].split(" ", 2)
    value, _, extras = rest.partition("\t")
    return int(index), int(fingerprint, 16), value, extras


def columns_of(rows: Sequence[str], indexes: list[int]) -> Columns:
    """
    Take rows apart, of which there must be some.

    :param indexes: Where their items now are. The note of one that has moved takes over the index in its row.
    """
    bodies, endings = _cut_at(SEPARATOR, rows)
    written, fingerprints, rests = zip(*map(str.split, bodies, repeat(" "), repeat(2)), strict=True)
    texts, inputs = _cut_at(SEPARATOR, endings)
    if (before := list(map(int, written))) != indexes:
        moves = zip(before, indexes, texts, strict=True)
        texts = [text if old == new else notes.moved_from(old, text) for old, new, text in moves]
    return Columns(fingerprints, *_cut_at("\t", rests), texts, inputs)


def note_in(row: str) -> str:
    return row.partition(SEPARATOR)[2].partition(SEPARATOR)[0]


def input_in(row: str) -> str:
    return row.partition(SEPARATOR)[2].partition(SEPARATOR)[2]


def with_note(row: str, note: str) -> str:
    body, _, rest = row.partition(SEPARATOR)
    return SEPARATOR.join([body, note, *rest.split(SEPARATOR)[1:]])


def with_ending_of(other: str, row: str) -> str:
    """Return a row that has neither, with the note and the input of another."""
    return "".join([row, *other.partition(SEPARATOR)[1:]])


def with_fingerprint(row: str, fingerprint: int) -> str:
    index, _, rest = row.split(" ", 2)
    return f"{index} {fingerprint:x} {rest}"


def with_pushed(row: str, value: str, pushed: dict[str, str]) -> str:
    """Return the row with another value and other XComs."""
    index, fingerprint, _, extras = read(row)
    assets = assets_in(extras)
    return write(index, fingerprint, value, pushed, assets and json.loads(assets))


def extras_of(row: str) -> str:
    return row.partition(SEPARATOR)[0].partition("\t")[2]


def pushed_in(extras: str) -> Iterator[tuple[str, str]]:
    return ((codec.decode(key), text) for key, text in _pairs(extras) if key != _ASSETS)


def assets_in(extras: str) -> str | None:
    return next((text for key, text in _pairs(extras) if key == _ASSETS), None)


def with_assets(row: str, assets: str | None) -> str:
    return f"{row}\t{_ASSETS}\t{assets}" if assets else row


def _pairs(extras: str) -> Iterator[tuple[str, str]]:
    fields = extras.split("\t") if extras else []
    return zip(fields[::2], fields[1::2], strict=True)


def _cut_at(mark: str, texts: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    if mark not in "".join(texts):
        return texts, [""] * len(texts)
    before, _, after = zip(*map(str.partition, texts, repeat(mark)), strict=True)
    return before, after
