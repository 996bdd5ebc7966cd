"""The wire format, with no I/O: a frame is a 4-byte big-endian length and a msgpack array that starts with an id."""

from __future__ import annotations

import msgspec

HEADER_BYTES = 4
MAX_FRAME_BYTES = 1 << 30

NO_ID = -1
"""The id of a frame that answers, or asks for, nothing."""


class ProtocolError(Exception):
    """The bytes on the channel are not the frames that were expected."""


class _Head(msgspec.Struct, array_like=True):
    id: int


_head = msgspec.msgpack.Decoder(_Head)
_fields = msgspec.msgpack.Decoder(list[msgspec.Raw])


def check_size(size: int) -> None:
    if size > MAX_FRAME_BYTES:
        raise ProtocolError(
            f"a message of {size:,} bytes is over the channel's limit of {MAX_FRAME_BYTES:,}; "
            "store large values elsewhere and pass a reference"
        )


def encode(*fields: object) -> bytes:
    """Return the frame, header included, whose array holds ``fields``."""
    payload = msgspec.msgpack.encode(fields)
    return len(payload).to_bytes(HEADER_BYTES, "big") + payload


def read_id(payload: bytes) -> int:
    try:
        return _head.decode(payload).id
    except (msgspec.DecodeError, RecursionError) as error:
        raise ProtocolError(f"a frame of {len(payload):,} bytes is malformed: {error}") from None


def salvage_id(payload: bytes) -> int:
    """Return the id at the start of a payload whose rest may be malformed, or `NO_ID`."""
    if payload and 0x91 <= payload[0] <= 0x9F:  # A short array.
        for width in (1, 2, 3, 5, 9):  # The sizes of a msgpack integer.
            try:
                return msgspec.msgpack.decode(payload[1 : 1 + width], type=int)
            except msgspec.DecodeError:
                continue
    return NO_ID


def with_id(payload: bytes, new_id: int) -> bytes:
    """Return a well-formed payload as a frame with another id."""
    return encode(new_id, *_fields.decode(payload)[1:])


class Splitter:
    """Cuts a byte stream into payloads, holding no more than has arrived. For one thread."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._in_header = True
        self.wanted = HEADER_BYTES
        """How many more bytes complete the current header or payload."""

    def feed(self, data: bytes) -> list[bytes]:
        """Take the next bytes, and return the payloads that they complete."""
        payloads = []
        position = 0
        while position < len(data):
            part = data[position : position + self.wanted]
            position += len(part)
            self.wanted -= len(part)
            self._parts.append(part)
            if self.wanted:
                break
            whole = b"".join(self._parts)
            self._parts.clear()
            if self._in_header:
                self.wanted = int.from_bytes(whole, "big")
                check_size(self.wanted)
                if not self.wanted:
                    raise ProtocolError("a frame is empty")
            else:
                payloads.append(whole)
                self.wanted = HEADER_BYTES
            self._in_header = not self._in_header
        return payloads

    def end(self) -> None:
        """Note the end of the stream, which is an error inside a frame."""
        if self._parts or not self._in_header:
            raise ProtocolError(f"the stream ended inside a frame, at least {self.wanted:,} bytes short")
