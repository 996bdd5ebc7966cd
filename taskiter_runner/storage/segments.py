"""
A segment: an `OutcomeBlock` as it is stored. It is encoded once, and never changed. docs/formats.md describes it.

It has four parts, each with some of the columns, so that a reader fetches only what it needs, and so that users' values
can pass through the XCom backend while the rest stays where REST can read it.
"""

from __future__ import annotations

import struct
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate, chain
from operator import add
from typing import Any, Literal, NamedTuple, Self, get_args

import msgspec
import zstandard

from taskiter_runner.core.indexes import runs_of
from taskiter_runner.core.outcome import Fault
from taskiter_runner.core.outcome_block import OutcomeBlock

Part = Literal["records", "values", "inputs", "pushes"]
PARTS: tuple[Part, ...] = get_args(Part)

COLUMNS: dict[Part, tuple[str, ...]] = {
    "records": tuple(name for name in OutcomeBlock.__struct_fields__ if name not in ("indexes", *PARTS)),
    **{part: (part,) for part in PARTS[1:]},
}

MOST_ROWS = 12_000
MOST_BYTES = 512 * 1024
"""Of values, inputs, pushed XComs and errors, unless one row has more."""

_READABLE_BYTES = 2_500
"""A shorter part is not compressed, so that people can read it in Airflow's UI."""
_FRAME = struct.Struct("<4Q4I")
_decode = msgspec.json.Decoder(OutcomeBlock).decode


class Segment(NamedTuple):
    parts: tuple[bytes, ...]
    """In the order of `PARTS`. One that no row has anything for is empty."""
    counts: tuple[int, ...]
    """How many rows have something in each."""

    @classmethod
    def of(cls, block: OutcomeBlock) -> Self:
        counts = tuple(count_in(block, part) for part in PARTS)
        return cls(tuple(encode(block, part) if n else b"" for part, n in zip(PARTS, counts, strict=True)), counts)

    def decode(self, part: Part) -> OutcomeBlock:
        return decode(data) if (data := self.parts[PARTS.index(part)]) else OutcomeBlock([])

    def framed(self) -> list[bytes]:
        """Return what to write, one after another, so that `take_framed` finds it again."""
        return [_FRAME.pack(*map(len, self.parts), *self.counts), *self.parts]


def take_framed(buffer: bytearray) -> Iterator[Segment]:
    """Remove the whole segments from the start of a buffer."""
    while len(buffer) >= _FRAME.size:
        fields = _FRAME.unpack_from(buffer)
        if (cuts := list(accumulate(fields[:4], initial=_FRAME.size)))[-1] > len(buffer):
            return
        with memoryview(buffer) as view:
            parts = tuple(bytes(view[cuts[at] : cuts[at + 1]]) for at in range(4))
        del buffer[: cuts[-1]]
        yield Segment(parts, fields[4:])


def count_in(block: OutcomeBlock, part: Part) -> int:
    return len(block) if part == "records" else sum(map(bool, getattr(block, part)))


def encode(block: OutcomeBlock, part: Part) -> bytes:
    """The block must have a row."""
    columns = {name: getattr(block, name) for name in COLUMNS[part]}
    used = {name: column for name, column in columns.items() if any(each is not None for each in column)}
    text = msgspec.json.encode({"indexes": list(chain.from_iterable(runs_of(block.indexes))), **used})
    return text if len(text) <= _READABLE_BYTES and text.isascii() else compressed(text)


def decode(data: bytes) -> OutcomeBlock:
    """Return a block with the columns of one part. Raises `ValueError`."""
    block = _decode(data if is_readable(data) else decompressed(data))
    runs = zip(block.indexes[::2], block.indexes[1::2], strict=True)
    block.indexes = list(chain.from_iterable([range(first, first + count) for first, count in runs]))
    if {len(column) for column in msgspec.structs.astuple(block)} - {0, len(block)}:
        raise ValueError("it is damaged")
    return block


def is_readable(data: bytes) -> bool:
    return data.startswith(b"{")


def decoded_size(data: bytes) -> int:
    return zstandard.frame_content_size(data) if data and not is_readable(data) else len(data)


def compressed(data: bytes) -> bytes:
    return zstandard.ZstdCompressor(level=1, write_checksum=True).compress(data)


def decompressed(data: bytes) -> bytes:
    try:
        return zstandard.decompress(data)
    except zstandard.ZstdError:
        raise ValueError("it is damaged") from None


class Cutter:
    """
    Gathers rows, and cuts them into blocks of a segment's size, in index order. For one thread at a time.

    It holds half a segment back. By the time the others are cut, their slower neighbours have mostly joined them.
    """

    def __init__(self) -> None:
        self._blocks: list[OutcomeBlock] = []
        self._rows = self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, block: OutcomeBlock) -> list[OutcomeBlock]:
        """Return the blocks that are now full."""
        if block:
            self._blocks.append(block)
            self._rows += len(block)
            self._bytes += _size_of(block)
        return self._cut(1.5) if self._rows >= 1.5 * MOST_ROWS or self._bytes >= 1.5 * MOST_BYTES else []

    def rest(self) -> list[OutcomeBlock]:
        return self._cut(0)

    def _cut(self, held_back: float) -> list[OutcomeBlock]:
        whole, start, blocks = _in_order(self._blocks), 0, []
        # Where bytes can't be what fills a segment, the rows need not be measured.
        ends = list(accumulate(_sizes(whole), initial=0)) if self._bytes > MOST_BYTES else [0] * (len(whole) + 1)
        while rows := len(whole) - start:
            if max(rows / MOST_ROWS, (ends[-1] - ends[start]) / MOST_BYTES) < held_back:
                break
            stop = max(start + 1, min(start + MOST_ROWS, bisect_right(ends, ends[start] + MOST_BYTES) - 1))
            blocks.append(whole.cut(start, stop) if stop - start < len(whole) else whole)
            start = stop
        self._blocks = [whole.cut(start, len(whole))] if rows else []
        self._rows, self._bytes = rows, sum(map(_size_of, self._blocks))
        return blocks


def _in_order(blocks: list[OutcomeBlock]) -> OutcomeBlock:
    whole = OutcomeBlock.joined(sorted(blocks, key=lambda block: block.indexes[0]))
    indexes = whole.indexes
    return whole if sorted(indexes) == indexes else whole.take(sorted(range(len(whole)), key=indexes.__getitem__))


def _size_of(block: OutcomeBlock) -> int:
    texts = sum(sum(map(len, filter(None, column))) for column in (block.values, block.inputs, block.assets))
    return (
        texts
        + sum(map(_size_of_pushed, filter(None, block.pushes)))
        + sum(map(_size_of_fault, filter(None, block.faults)))
    )


def _sizes(block: OutcomeBlock) -> list[int]:
    """The same for each row."""
    sizes = [0] * len(block)
    measures: list[tuple[list[Any], Callable[[Any], int]]] = [
        (each, len) for each in (block.values, block.inputs, block.assets)
    ]
    for column, size_of in [*measures, (block.pushes, _size_of_pushed), (block.faults, _size_of_fault)]:
        sizes = list(map(add, sizes, [size_of(each) if each else 0 for each in column])) if column else sizes
    return sizes


def _size_of_pushed(pushed: dict[str, str]) -> int:
    return sum(map(len, chain(pushed, pushed.values())))


def _size_of_fault(fault: Fault) -> int:
    return len(fault.message) + len(fault.long_message or "") + len(fault.frames) // 8  # Frames compress well.
