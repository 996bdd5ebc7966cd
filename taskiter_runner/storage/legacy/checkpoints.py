"""
Checkpoints of versions 1 to 3: a header, and numbered slots that each hold some rows, or a piece of those.

A slot counts only if it is of the header's generation. One with a lower serial than a slot before it has been merged
into that.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from typing import Any

from taskiter_runner.core import packing
from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.storage.legacy import rows

VERSIONS = (1, 2, 3)


def is_header(value: Any) -> bool:
    """Builds between the releases wrote a ``try_number``, and rows that would be misread here."""
    return isinstance(value, dict) and value.get("version") in VERSIONS and "try_number" not in value


def upgraded_header(header: dict[str, Any]) -> dict[str, Any]:
    stream = {"name": header.get("generation"), "chunks": header.get("slots", 0), "size": 0, "is_legacy": True}
    return {**header, "streams": [stream]}


def slot_key(number: int) -> str:
    return f"taskiter.checkpoint.{number}"


def references_in(slot: Any, generation: str) -> list[Any]:
    """Return what the XCom backend may have to purge."""
    return (
        [packing.reference_in(slot["stored"], "rows"), *slot.get("replaces", ())] if _counts(slot, generation) else []
    )


def blocks(
    generation: str, numbers: Iterator[int], storage: Any, on_loss: Callable[[int, Exception], None]
) -> Iterator[OutcomeBlock]:
    serial, pieces = 0, list[Any]()
    for number in numbers:
        try:
            if not _counts(slot := storage.get(slot_key(number)), generation):
                raise LookupError(f"slot {number} is missing or has expired")
            if slot["serial"] < serial:
                continue
            serial, piece = slot["serial"], packing.piece_in(value := storage.load(slot["stored"]))
            pieces = [*pieces, value] if piece and piece.number else [value]
            if piece and piece.number < piece.pieces - 1:
                continue
            text = whole.get("rows") if isinstance(whole := packing.unpack(pieces), dict) else None
            if not isinstance(text, str) or zlib.crc32(text.encode()) != slot["crc"]:
                raise ValueError("its rows are missing or damaged")
            block = rows.block_of_lines(text)
        except Exception as error:
            on_loss(number, error)
        else:
            yield block


def _counts(slot: Any, generation: str) -> bool:
    return isinstance(slot, dict) and slot.get("version") in VERSIONS and slot.get("generation") == generation
