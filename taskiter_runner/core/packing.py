"""
Making a dict of any size into pieces that every database and proxy takes. docs/formats.md describes the pieces.

Stock MySQL can neither read nor delete an XCom above 256 KB, and a stock nginx refuses a request above 1 MiB.
"""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import msgspec

MOST_BYTES = 190_000
"""For one stored value. It leaves room below 200,000 for what is stored around the value."""
LEAST_BYTES = 4_000
"""Pieces that a server refuses are halved down to this."""

FIELD = "packed"
_AT_A_TIME = 1024 * 1024


class TooLarge(RuntimeError):
    """A write was refused for its size, so it is no use repeating it as it is."""


class Piece(msgspec.Struct):
    name: str
    """Piece ``n`` is stored under ``{name}.{n}``, except for the first."""
    number: int
    pieces: int
    data: str


def fits(value: Any, most: int) -> bool:
    """Say whether a value takes at most so many bytes in a database, as JSON text and as MySQL's binary JSON."""
    # The first test is the quick one, and spares a large value the others.
    return _binary_size(value, most) <= most and len(json.dumps(value, default=repr)) <= most


def reference_in(stored: Any, field: str) -> Any:
    """Return what a backend has made of a value with this field, or of a piece, unless that is the thing itself."""
    return None if isinstance(stored, dict) and (field in stored or FIELD in stored) else stored


def room_in(most: int) -> int:
    """Return how many bytes a stored value of this size holds as base64, beside a few short fields."""
    return (most - 600) * 3 // 4


def smaller(most: int) -> int | None:
    """Return the size of the pieces to try after a refusal, if there is one."""
    return most // 2 if most // 2 >= LEAST_BYTES else None


def pack(value: dict[str, Any], name: str, *, keep: Collection[str], most: int, first: int = MOST_BYTES) -> list[Any]:
    """
    Return the pieces of a value, each of at most ``most`` bytes.

    :param keep: The fields that stay readable in the first piece. They must be small.
    :param first: A lower limit for the first piece.
    """
    kept = {field: member for field, member in value.items() if field in keep}
    data = _compressed(json.dumps({field: value[field] for field in value if field not in keep}, separators=(",", ":")))
    empty = {FIELD: msgspec.to_builtins(Piece(name, 10**9, 10**9, ""))}
    step, start = _room(empty, most), _room({**kept, **empty}, min(first, most))
    cuts = [0, *range(start, len(data), step), len(data)]
    pieces: list[Any] = []
    for number in range(count := len(cuts) - 1):
        text = base64.b64encode(data[cuts[number] : cuts[number + 1]]).decode()
        pieces.append({**({} if number else kept), FIELD: msgspec.to_builtins(Piece(name, number, count, text))})
    return pieces


def piece_in(value: Any) -> Piece | None:
    """Return None for a value that is stored as it is. Raises `ValueError`."""
    return msgspec.convert(value[FIELD], Piece) if isinstance(value, dict) and FIELD in value else None


def further_keys(first: Any) -> list[str]:
    """Return the keys of the pieces that follow a stored value. Raises `ValueError`."""
    piece = piece_in(first)
    return [f"{piece.name}.{number}" for number in range(1, piece.pieces)] if piece else []


def unpack(stored: Sequence[Any]) -> Any:
    """Return the value for all its pieces, or for the value itself alone. Raises `ValueError`."""
    if (first := piece_in(stored[0])) is None:
        return stored[0]
    pieces = [piece for piece in map(piece_in, stored) if piece and piece.name == first.name]
    if [piece.number for piece in pieces] != list(range(first.pieces)):
        raise ValueError("a piece of it is missing")
    try:
        fields = json.loads(zlib.decompress(b"".join(base64.b64decode(piece.data) for piece in pieces)))
        return {**{field: member for field, member in stored[0].items() if field != FIELD}, **fields}
    except (ValueError, TypeError, zlib.error):
        raise ValueError("a piece of it is damaged") from None


def whole(first: Any, get: Callable[[str], Any]) -> Any:
    """The same, given a way to get each further piece by its key."""
    return unpack([first, *map(get, further_keys(first))])


def keyed_pieces(
    key: str, value: dict[str, Any], *, keep: Collection[str] = (), most: int = MOST_BYTES
) -> list[tuple[str, Any]]:
    """Return what to store, by key. The first piece comes last, so that a reader who finds it finds them all."""
    if fits(value, most):
        return [(key, value)]
    first, *others = pack(value, key, keep=keep, most=most)
    return [*zip(further_keys(first), others, strict=True), (key, first)]


def _compressed(text: str) -> bytearray:
    compressor, data = zlib.compressobj(level=1), bytearray()
    for start in range(0, len(text), _AT_A_TIME):
        data += compressor.compress(text[start : start + _AT_A_TIME].encode())
    data += compressor.flush()
    return data


def _room(around: dict[str, Any], most: int) -> int:
    """Return how many bytes a piece can hold before they are turned into base64."""
    return max(0, most - max(len(json.dumps(around)), _binary_size(around, most))) // 4 * 3


def _binary_size(value: Any, enough: int) -> int:
    """Return no less than MySQL needs for a value, or anything above ``enough``."""
    if isinstance(value, str):
        return 5 + (len(value) if value.isascii() else len(value.encode(errors="replace")))
    if isinstance(value, dict):
        return _binary_size([*value, *value.values()], enough)
    if isinstance(value, list | tuple):
        size = 8
        for member in value:
            if (size := size + 5 + _binary_size(member, enough)) > enough:
                break
        return size
    return 2 if isinstance(value, int) and abs(value) < 2**31 else 8
