"""
The segments that one try has added to the checkpoint: their bytes, in numbered chunks. The rules:

- A stream has a random name, so that no late write or delete of another try or checkpoint can reach it.
- The bytes never change, and a chunk says where in the stream it begins. So any version of a chunk is sound.
- Only the last chunk is written again, to grow while it is small. So their number follows the bytes stored and not
  the time taken. It does not grow if its write may have been sent twice, as the first could land after the longer one,
  or if it shows a secret that has become known since.
- The header names a stream before its first chunk is written. The next try looks past the chunks that the header
  counts, and then closes the stream at the size that it has found. What lands later is ignored.
- A chunk that is refused for its size is made smaller. If the smallest is refused, its segments are left out.
"""

from __future__ import annotations

import base64
import itertools
import logging
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import msgspec

from taskiter_runner.core import packing
from taskiter_runner.sdk.background import in_background
from taskiter_runner.sdk.masking import describe
from taskiter_runner.storage import segments
from taskiter_runner.storage.keys import CHECKPOINT_KEY
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.legacy import checkpoints as legacy
from taskiter_runner.storage.segments import Segment

log = logging.getLogger("taskiter")

GROWS_TO = 64 * 1024

_FIELD = "segments"
_OBJECT_BYTES = 4 * 1024 * 1024
"""For a chunk that the XCom backend keeps outside the database."""
_RESENT_AFTER_SECONDS = 1.0
"""Airflow's client waits at least so long before it sends a request again."""
_REMOVED_AT_ONCE = 64


class Storage(Protocol):
    def get(self, key: str) -> Any: ...
    def set(self, key: str, value: Any) -> None: ...
    def delete(self, key: str) -> None: ...
    def store(self, name: str, value: Any) -> Any: ...
    def load(self, stored: Any) -> Any: ...
    def purge(self, stored: Any) -> None: ...

    @property
    def holds_data_elsewhere(self) -> bool: ...


class Stream(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a header says of one."""

    name: str
    chunks: int = 0
    size: int | None = None
    """None until it is closed, and until then it may have more chunks."""
    skipped: tuple[int, ...] = ()
    """The chunks that a try could not read before it withdrew outcomes. No row hides what they hold."""
    is_legacy: bool = False

    def key(self, number: int) -> str:
        return legacy.slot_key(number) if self.is_legacy else f"{CHECKPOINT_KEY}.{self.name}.{number}"


class Chunk(msgspec.Struct):
    start: int
    stop: int
    first: int | None
    """Where the first segment begins that does so in this chunk."""
    stored: Any
    """What the XCom backend has made of its bytes: themselves, or a reference to them."""
    replaces: Any = None
    """The reference of its shorter version. Its try may end before it has purged that."""

    @property
    def reference(self) -> Any:
        return packing.reference_in(self.stored, _FIELD)


class _Missing(LookupError):
    pass


@dataclass
class _Write:
    number: int
    chunk: Chunk
    may_land_again: bool = False


class _Taken(NamedTuple):
    """A segment's place in the stream, and its offset in the ledger."""

    start: int
    stop: int
    offset: int


class StreamWriter:
    """For one thread at a time. The stream begins where the ledger now ends."""

    def __init__(self, storage: Storage, ledger: Ledger) -> None:
        self.stream = Stream(secrets.token_hex(6))
        self._taken_up_to = ledger.end
        """Segments are taken from the ledger as late as can be, and so masked by all the secrets known by then."""
        self._tail, self._tail_start, self._size = bytearray(), 0, 0
        """The bytes from the growing chunk on, where in the stream they begin, and how much of that is stored."""
        self._in_tail: list[_Taken] = []
        self._masked_copies = 0
        self.has_left_out = False
        self._has_dropped_a_write = False
        """Its chunk may yet land."""
        self._storage = storage
        self._ledger = ledger
        self._most = packing.MOST_BYTES
        self._has_objects = storage.holds_data_elsewhere
        self._growing: Chunk | None = None
        self._unconfirmed: _Write | None = None
        """A write that raised. It may have landed, so it is repeated as it is."""

    @property
    def stored_up_to(self) -> int:
        """The ledger's segments before this offset would survive a hard kill, but for any that the server refuses."""
        return self._taken_up_to - (self._end - self._size)

    @property
    def _end(self) -> int:
        return self._tail_start + len(self._tail)

    def save(self, up_to: int) -> None:
        """Store the ledger up to an offset. If this raises, the next call takes up where it failed."""
        while self._unconfirmed or self.stored_up_to < up_to:
            write = self._unconfirmed = self._unconfirmed or self._next_write(up_to)
            began, was_sent, write.may_land_again = time.monotonic(), write.may_land_again, True
            try:
                self._storage.set(self.stream.key(write.number), msgspec.to_builtins(write.chunk))
            except packing.TooLarge as refusal:
                if not self.settle():
                    self._give_way(write, refusal)
            else:
                write.may_land_again = was_sent or time.monotonic() - began >= _RESENT_AFTER_SECONDS
                self._confirm(write)

    @property
    def closed(self) -> Stream:
        """The stream for its removal. Unless a write is in doubt, nobody need look for more chunks."""
        is_sure = not (self._unconfirmed or self._has_dropped_a_write)
        return Stream(self.stream.name, self.stream.chunks, self._size if is_sure else None)

    def settle(self) -> bool:
        """Confirm a write that raised or drop it, and say whether it had landed. Raises if that can't be found out."""
        if (write := self._unconfirmed) is None:
            return False
        with suppress(LookupError, ValueError):
            if _read(self._storage, self.stream, write.number).stop == write.chunk.stop:
                self._confirm(write)
                return True
        self._unconfirmed, self._has_dropped_a_write = None, True
        _purge(self._storage, [write.chunk.reference])
        return False

    def _next_write(self, up_to: int) -> _Write:
        while True:
            room = _OBJECT_BYTES if self._has_objects else packing.room_in(self._most)
            self._take(up_to, room)
            growing = self._growing
            if growing and self._end - growing.start > min(GROWS_TO, room):
                growing = None
            start = growing.start if growing else self._size
            stop = min(self._end, start + room)
            data = bytes(self._tail[start - self._tail_start : stop - self._tail_start])
            value = {_FIELD: base64.b64encode(segments.compressed(data)).decode()}
            stored = self._storage.store(f"{CHECKPOINT_KEY}.{secrets.token_hex(8)}", value)
            if not self._has_objects or packing.fits(stored, self._most):
                break
            _purge(self._storage, [packing.reference_in(stored, _FIELD)])  # It would stay in the database.
            self._has_objects = False
        first = next((each.start for each in self._in_tail if start <= each.start < stop), None)
        chunk = Chunk(start, stop, first, stored, growing.reference if growing else None)
        return _Write(self.stream.chunks - bool(growing), chunk)

    def _take(self, up_to: int, room: int) -> None:
        if self._growing:
            self._ledger.mask_again(self._in_tail[0].offset, self._taken_up_to)
            self._growing = self._growing if self._ledger.masked_copies == self._masked_copies else None
        start = self._growing.start if self._growing else self._size
        del self._tail[: start - self._tail_start]
        self._tail_start, self._in_tail = start, [each for each in self._in_tail if each.stop > start]
        while self._taken_up_to < up_to and self._end - self._size < room:
            segment, taken_up_to = self._ledger.segment_at(self._taken_up_to)
            data = b"".join(segment.framed())
            self._in_tail.append(_Taken(self._end, self._end + len(data), self._taken_up_to))
            self._tail += data
            self._taken_up_to = taken_up_to
        self._masked_copies = self._ledger.masked_copies

    def _confirm(self, write: _Write) -> None:
        self._unconfirmed, self._growing = None, None if write.may_land_again else write.chunk
        self.stream = Stream(self.stream.name, write.number + 1)
        self._size = write.chunk.stop
        _purge(self._storage, [write.chunk.replaces])

    def _give_way(self, write: _Write, refusal: packing.TooLarge) -> None:
        self._growing = None
        if write.number < self.stream.chunks:
            return
        if smaller := packing.smaller(min(self._most, (write.chunk.stop - write.chunk.start) * 4 // 3)):
            self._most, self._has_objects = smaller, False
            return
        self._size = self._end
        if not self.has_left_out:
            log.warning("Some finished items have no checkpoint, and a retry would run them again: %s", refusal)
        self.has_left_out = True


class StreamReader:
    """:param on_error: Hears of each chunk that can't be read, and may raise."""

    def __init__(self, storage: Storage, stream: Stream, on_error: Callable[[Exception], None]) -> None:
        self.closed = stream
        """Once it has been read, what the next header says of it."""
        self.lost: dict[int, Exception] = {}
        """By number, the chunks that could not be read."""
        self._storage = storage
        self._stream = stream
        self._on_error = on_error

    def segments(self, check_stop: Callable[[], None]) -> Iterator[Segment]:
        stream, numbers = self._stream, self._numbers(check_stop)
        if stream.is_legacy:
            yield from map(Segment.of, filter(None, legacy.blocks(stream.name, numbers, self._storage, self._lose)))
            return
        buffer, at = bytearray(), None
        for chunk, data in self._chunks(numbers):
            if at is None or chunk.start > at:  # What came before is lost, and with it any segment that has begun.
                buffer.clear()
                at = chunk.first
            if at is not None:
                buffer += data[at - chunk.start : None if stream.size is None else max(0, stream.size - chunk.start)]
                at = max(at, chunk.stop)
                yield from segments.take_framed(buffer)

    def _numbers(self, check_stop: Callable[[], None]) -> Iterator[int]:
        for number in itertools.count() if self._stream.size is None else range(self._stream.chunks):
            check_stop()
            if number not in self._stream.skipped:
                yield number

    def _chunks(self, numbers: Iterator[int]) -> Iterator[tuple[Chunk, bytes]]:
        stream, count, size, last = self._stream, self._stream.chunks, 0, None
        for number in numbers:
            try:
                last = chunk = _read(self._storage, stream, number)
                count, size = max(count, number + 1), max(size, chunk.stop)
                value = self._storage.load(chunk.stored)
                if not isinstance(value, dict):  # Object storage answers for a missing object with its path.
                    raise LookupError(f"the object of chunk {number} is missing")
                data = segments.decompressed(base64.b64decode(value[_FIELD]))
            except Exception as error:
                if number >= stream.chunks and isinstance(error, _Missing):
                    break
                self._lose(number, error)
                if number >= count:
                    count = number + 1
                    break
            else:
                yield chunk, data
        if stream.size is None:
            self.closed = Stream(stream.name, count, size)
            _purge(self._storage, [last and last.replaces], is_likely_gone=True)

    def _lose(self, number: int, error: Exception) -> None:
        self._on_error(error)
        self.lost[number] = error


def remove(storage: Storage, streams: Iterable[Stream]) -> None:
    """Remove them and their objects, as far as the stores allow. The first chunk of each goes last. It never raises."""
    try:
        for stream in streams:
            count = stream.chunks
            while stream.size is None and storage.get(stream.key(count)) is not None:
                count += 1
            for start in range(1, count, _REMOVED_AT_ONCE):
                numbers = range(start, min(count, start + _REMOVED_AT_ONCE))
                removals = [in_background(partial(_remove, storage, stream, number)) for number in numbers]
                if errors := [error for removal in removals if (error := removal.exception())]:
                    raise errors[0]
            if count:
                _remove(storage, stream, 0)
    except Exception as error:
        log.warning("A checkpoint could not be removed, and is left to expire: %s", describe(error))


def _remove(storage: Storage, stream: Stream, number: int) -> None:
    if storage.holds_data_elsewhere:
        with suppress(LookupError, ValueError):
            if stream.is_legacy:
                references = legacy.references_in(storage.get(stream.key(number)), stream.name)
            else:
                references = [(chunk := _read(storage, stream, number)).reference, chunk.replaces]
            _purge(storage, references[:1])
            _purge(storage, references[1:], is_likely_gone=True)
    storage.delete(stream.key(number))


def _read(storage: Storage, stream: Stream, number: int) -> Chunk:
    if (value := storage.get(stream.key(number))) is None:
        raise _Missing(f"chunk {number} is missing or has expired")
    return msgspec.convert(value, Chunk)


def _purge(storage: Storage, references: Iterable[Any], *, is_likely_gone: bool = False) -> None:
    for reference in references:
        try:
            if reference is not None:
                storage.purge(reference)
        except Exception as error:
            if not is_likely_gone:
                log.warning("The XCom backend could not delete part of a checkpoint: %s", describe(error))
