"""A part of a segment as values that an XCom or the state store can hold. The command and the tab need no Airflow."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from typing import Any

from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.storage import segments
from taskiter_runner.storage.results.format import Link

FIELD = "segment"
"""It has the key that the piece was written for."""
INLINE_BYTES = 6 * 1024
"""A part up to this size may go inside its manifest, which saves a request on each side."""
TINY_BYTES = 150
"""So does one of many that is no larger than a link, as when thousands of items return None."""


def piece(key: str, data: bytes, *, is_whole: bool) -> dict[str, str]:
    if is_whole and segments.is_readable(data):
        return {FIELD: key, "text": data.decode()}
    return {FIELD: key, "data": base64.b64encode(data).decode()}


def joined(pieces: Iterable[tuple[str, Any]]) -> bytes:
    """:param pieces: Each with the key under which it was found."""
    data = []
    for key, found in pieces:
        if found.get(FIELD) != key:
            raise LookupError("it is from another run of that task")
        data.append(found["text"].encode() if "text" in found else base64.b64decode(found["data"]))
    return b"".join(data)


def inline(task_id: str, data: bytes, count: int, first: int) -> Link:
    return Link(task_id, "", count, first, inline=piece("", data, is_whole=True))


def inline_links(task_id: str, block: OutcomeBlock, part: segments.Part) -> list[Link]:
    """Return what lists a part of a block of any size, without storing anything."""
    count = segments.count_in(block, part)
    return [inline(task_id, segments.encode(block, part), count, block.indexes[0])] if count else []
