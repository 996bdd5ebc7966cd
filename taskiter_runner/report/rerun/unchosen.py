"""The finished items that a rerun runs again although nobody chose them."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from taskiter_runner.core import fingerprint
from taskiter_runner.storage.results.entries import Entries

_MAY_BE_ONE = re.compile(r"^([0-9a-f]*0{16}|0) |,\[\d+, ?\d+\]", re.MULTILINE)
"""In notes as they are stored: no fingerprint, or a call. It spares decoding the others."""


class Unchosen(NamedTuple):
    without_fingerprint: int = 0
    in_calls: int = 0
    """Their batch's call pushed XComs or owes a callback, and is kept whole or not at all."""


def unchosen_in(entries: Entries, indexes: range, chosen: set[int]) -> Unchosen:
    without_fingerprint = 0
    others: Counter[tuple[int | None, int, int]] = Counter()
    for entry in entries.between(indexes, None, lambda text: bool(_MAY_BE_ONE.search(text))):
        if entry.index in chosen:
            continue
        if fingerprint.parts_of(int(entry.fingerprint, 16))[1] == fingerprint.NONE:
            without_fingerprint += 1
        elif entry.note.call:
            others[entry.note.try_number, *entry.note.call] += 1
    return Unchosen(without_fingerprint, sum(count for (_, _, size), count in others.items() if count < size))
