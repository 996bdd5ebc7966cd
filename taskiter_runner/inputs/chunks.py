"""Which values of a mapped upstream to fetch, and the one chunk that is held."""

from __future__ import annotations

import operator
import weakref
from typing import Any

from taskiter_runner import options
from taskiter_runner.inputs.offsets import OffsetReader
from taskiter_runner.sdk import features
from taskiter_runner.sdk.background import ReadingLock
from taskiter_runner.sdk.upstreams import MappedUpstream, is_timeout

_REPLY_BYTES = 1_000_000
_GROWTH = 4


class Chunks:
    """
    Values as they are stored, before the XCom backend has seen them. Any thread may read.

    The first chunk is one value. Later ones grow, up to ``most`` values, for as long as the replies are small.
    """

    def __init__(self, reader: OffsetReader, most: int) -> None:
        self._reader = reader
        self._most = most
        self._size = 1
        self._fetched = 0
        self._held: tuple[range, list[Any]] = (range(0), [])
        """The indexes asked for, and what came. Less came only if the sequence ends there."""
        self._fetching = ReadingLock()

    def length(self) -> int:
        """Return the number of values. Unlike ``len()`` of the sequence, raise if a cleared instance's is missing."""
        with self._fetching:
            return self._reader.length()

    def holds(self, index: int) -> bool:
        return index in self._held[0]

    def stored(self, index: int, *, alone: bool = False) -> Any:
        """Return the value at an index of 0 or more. ``alone`` says that its neighbours won't be wanted."""
        asked, values = self._held
        if index not in asked:
            with self._fetching:
                if index not in self._held[0]:
                    self._fetch(self._around(index, 1 if alone else self._size), index)
                asked, values = self._held
        if index - asked.start >= len(values):
            raise IndexError(index)
        return values[index - asked.start]

    def sliced(self, part: slice) -> list[Any]:
        range(0)[part]  # Raises for a slice that a list would refuse.
        bounds = (None if each is None else operator.index(each) for each in (part.start, part.stop, part.step))
        with self._fetching:
            return self._reader.read(slice(*bounds)).values

    def _fetch(self, asked: range, index: int) -> None:
        try:
            reply = self._reader.read(slice(asked.start, asked.stop))
        except Exception as error:
            if len(asked) == 1 or not is_timeout(error):
                raise
            # Airflow's client has tried several times by now, so finding the size by halving would take minutes.
            self._most, self._size = len(asked) // 2, 1
            return self._fetch(range(index, index + 1), index)
        self._held = asked, reply.values
        self._fetched += 1
        if reply.values:
            fitting = _REPLY_BYTES * len(reply.values) // reply.size
            self._size = max(1, min(self._most, self._size * _GROWTH, fitting))

    def _around(self, index: int, size: int) -> range:
        held = self._held[0]
        # The reader checks the first value by reading it again, which is free if the second chunk holds it.
        overlap = 1 if self._fetched == 1 and size > 1 else 0
        if index == held.start - 1:  # Reading backwards.
            return range(max(0, index + overlap - size + 1), index + overlap + 1)
        start = index - overlap if index == held.stop else index
        return range(start, start + size)


# By id: the stock class has slots, and hashes by reading all its values.
_chunks: dict[int, Chunks] = {}


def chunks_of(sequence: Any, chunk_size: int | None = None) -> Chunks:
    if (chunks := _chunks.get(id(sequence))) is None:
        features.require(features.MAPPED_VALUES)
        made = Chunks(OffsetReader(MappedUpstream(sequence)), chunk_size or options.xcom_sequence_chunk_size())
        if (chunks := _chunks.setdefault(id(sequence), made)) is made:
            weakref.finalize(sequence, _chunks.pop, id(sequence))
    return chunks
