"""Many indexes in short: as runs for storing, and as ``3,10-20`` for people."""

from __future__ import annotations

import re
from itertools import pairwise

_RANGE = re.compile(r"(\d+)(?:\s*(?:-|\.\.)\s*(\d+))?")


def runs_of(indexes: list[int]) -> list[tuple[int, int]]:
    """Return the first index and the length of each run that counts up by one. There must be an index."""
    if indexes == list(range(indexes[0], indexes[0] + len(indexes))):
        return [(indexes[0], len(indexes))]
    cuts = [at for at, (one, following) in enumerate(pairwise(indexes), 1) if following != one + 1]
    return [(indexes[start], stop - start) for start, stop in pairwise([0, *cuts, len(indexes)])]


def spell_indexes(indexes: list[int]) -> str:
    return ",".join(f"{first}-{first + count - 1}" if count > 1 else str(first) for first, count in runs_of(indexes))


def parse_indexes(text: str) -> tuple[range, ...]:
    """Read ``3,10-20``, where both ends count. Raises `ValueError`."""
    rest = _RANGE.sub("", text).strip(" ,;")
    found = [range(int(first), int(last or first) + 1) for first, last in _RANGE.findall(text)]
    if rest or not found or not all(found):
        raise ValueError(f"{text!r:.60} is no list of indexes; write it like 3,10-20")
    return tuple(found)
