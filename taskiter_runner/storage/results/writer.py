"""Storing parts of segments as XComs, and returning the links to them."""

from __future__ import annotations

import secrets
from functools import partial

from taskiter_runner.core import packing
from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.sdk import xcoms
from taskiter_runner.storage import segments
from taskiter_runner.storage.keys import PAGE_KEY, RECORDS_KEY
from taskiter_runner.storage.results import pieces
from taskiter_runner.storage.results.format import Link
from taskiter_runner.storage.segments import Part
from taskiter_runner.storage.xcom_access import XComWriter


def store(writer: XComWriter, part: Part, data: bytes, count: int, first: int, *, inline_up_to: int) -> list[Link]:
    """Return the link to an encoded part, or none if no row has anything in it."""
    if not count:
        return []
    # An account bypasses the XCom backend, and users' values must not.
    if len(data) <= inline_up_to and (part == "records" or xcoms.is_default_backend()):
        return [pieces.inline(writer.ti.task_id, data, count, first)]
    name, stored = writer.in_ever_smaller_pieces(partial(_put, writer, part, data))
    return [Link(writer.ti.task_id, name, count, first, stored)]


def store_block(writer: XComWriter, block: OutcomeBlock, part: Part, *, inline_up_to: int = 0) -> list[Link]:
    if not (count := segments.count_in(block, part)):
        return []
    return store(writer, part, segments.encode(block, part), count, block.indexes[0], inline_up_to=inline_up_to)


def _put(writer: XComWriter, part: Part, data: bytes, most: int) -> tuple[str, int]:
    """Return its name, and how many pieces it takes."""
    name, room = f"{RECORDS_KEY if part == 'records' else PAGE_KEY}.{secrets.token_hex(6)}", packing.room_in(most)
    may_stay_whole = len(data) > room and writer.has_backend(key := f"{name}.0")
    if may_stay_whole and writer.put_if_kept_elsewhere(key, pieces.piece(key, data, is_whole=True)):
        return name, 1
    starts = range(0, len(data), room)
    for number, start in enumerate(starts):
        key = f"{name}.{number}"
        writer.put(key, pieces.piece(key, data[start : start + room], is_whole=len(starts) == 1))
    return name, len(starts)
