"""
An item that succeeded or was skipped, as one line of text. The ledger and the checkpoints are made of these.

A row is ``index fingerprint value``, then for each pushed XCom a tab, its key, a tab and its value. Asset events are
under the key ``0``. Keys and values are ASCII JSON, which holds no tab and no line break.
"""

from __future__ import annotations

import json
from collections.abc import Container, Iterator
from typing import Any

from taskiter_runner.storage import codec

SKIPPED = "-"
NO_VALUE = "."
_ASSETS = "0"


def write(index: int, fingerprint: int, value: str, pushed: dict[str, str] | None, assets: Any = None) -> str:
    row = f"{index} {fingerprint:x} {value}"
    if pushed:
        row += "".join(f"\t{json.dumps(key)}\t{text}" for key, text in pushed.items())
    if assets:
        row += f"\t{_ASSETS}\t{json.dumps(assets, separators=(',', ':'))}"
    return row


def read(row: str) -> tuple[int, int, str, str]:
    """Return the index, the fingerprint, the value and the extras, which `pushed_in` and `assets_in` can read."""
    index, fingerprint, rest = row.split(" ", 2)
    value, _, extras = rest.partition("\t")
    return int(index), int(fingerprint, 16), value, extras


def with_fingerprint(row: str, fingerprint: int) -> str:
    index, _, rest = row.split(" ", 2)
    return f"{index} {fingerprint:x} {rest}"


def with_pushed(row: str, value: str, pushed: dict[str, str]) -> str:
    """Return the row with another value and other XComs."""
    index, fingerprint, _, extras = read(row)
    assets = assets_in(extras)
    return write(index, fingerprint, value, pushed, assets and json.loads(assets))


def with_only(row: str, keys: Container[str]) -> str:
    """Return a row that has nothing but what was pushed under these keys."""
    index, fingerprint, _, extras = read(row)
    return write(index, fingerprint, NO_VALUE, {key: text for key, text in pushed_in(extras) if key in keys})


def extras_of(row: str) -> str:
    return row.partition("\t")[2]


def pushed_in(extras: str) -> Iterator[tuple[str, str]]:
    return ((codec.decode(key), text) for key, text in _pairs(extras) if key != _ASSETS)


def assets_in(extras: str) -> str | None:
    return next((text for key, text in _pairs(extras) if key == _ASSETS), None)


def _pairs(extras: str) -> Iterator[tuple[str, str]]:
    fields = extras.split("\t") if extras else []
    return zip(fields[::2], fields[1::2], strict=True)
