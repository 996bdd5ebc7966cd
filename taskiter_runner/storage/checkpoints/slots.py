"""The stored form of a checkpoint, and how rows become its slots. docs/formats.md describes it."""

from __future__ import annotations

import secrets
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import msgspec

from taskiter_runner.core import packing
from taskiter_runner.storage.basis import Basis

T = TypeVar("T")

VERSION = 3
READABLE_VERSIONS = (1, 2, 3)
KEY = "taskiter.checkpoint"


class Header(msgspec.Struct, frozen=True):
    version: int
    generation: str
    inputs: str
    code: str
    slots: int = 0
    finished: str | None = None
    """The round of tries in which every item finished. A clear starts another round."""
    holds: tuple[str, int] | None = None
    """A round, and a try up to which failures stand in it."""
    reruns: tuple[str, ...] = ()
    """The keys of the requests that it has taken over."""
    withdrawals: int = 0
    """How many of its rows take an earlier outcome back."""
    try_number: int = 0
    round: str | None = None
    """Those of the try that wrote it."""
    basis: Basis | None = None
    has_ended: bool = False
    """Whether that try had the time to store all that it knew."""
    copies: tuple[str, ...] = ()
    """The keys of the copies of earlier headers, which the next copy makes needless."""
    unflushed: tuple[int, ...] = ()
    """The tries whose rows don't count if they wait for the flush of a resource."""
    voided: tuple[int, ...] = ()
    """The tries whose successes don't count, as a resource's teardown has failed or its set-up has emptied a file."""
    listed: int = 0
    """How many items a source has given."""
    is_listing: bool = False
    """Whether it may have given some that have no row yet."""
    has_gap: bool = False
    """Whether an earlier try was cut off like that, since the last plain clear."""
    may_be_rerun: bool = False
    """Whether the last clear, which was taken for a plain one, may have been made for a rerun over a source."""
    clear_number: int = 0
    """That of the Dag run, as the try that wrote it began."""


class Slot(msgspec.Struct):
    version: int
    generation: str
    serial: int
    crc: int
    stored: Any
    """What the XCom backend made of ``{"rows": text}``, or of one piece of that: itself, or a reference to it."""
    replaces: list[Any] = []
    """The references of the slots that were merged into it. Its try may end before it has purged them."""


class Storage(Protocol):
    def get(self, key: str) -> Any: ...
    def set(self, key: str, value: Any) -> None: ...
    def delete(self, key: str) -> None: ...
    def store(self, name: str, value: Any) -> Any: ...
    def load(self, stored: Any) -> Any: ...
    def purge(self, stored: Any) -> None: ...

    @property
    def holds_data_elsewhere(self) -> bool: ...


def ended_key(try_number: int) -> str:
    return f"taskiter.ended.{try_number}"


def began_key(try_number: int) -> str:
    return f"taskiter.began.{try_number}"


def write_header(storage: Storage, key: str, header: Header) -> None:
    storage.set(key, msgspec.json.decode(msgspec.json.encode(header)))  # A tuple is no JSON to Airflow.


def read_header(storage: Storage, try_number: int) -> Header | None:
    """
    Return the latest that the tries before this one have written.

    The server may carry out a write late or twice, so what is under `KEY` may be old, or back after its removal. A try
    therefore copies its last header, and the first of a rerun, to a key that is written once. Such a copy wins.
    """
    header = None if (value := storage.get(KEY)) is None else _parsed(value, Header)
    for number in range(try_number - 1, max(0, header.try_number - 1 if header else 0), -1):
        for key in (ended_key(number), began_key(number)):
            if (value := storage.get(key)) is not None:
                copy = _parsed(value, Header)
                # With no header beside it, a finished checkpoint has been removed, and its slots with it.
                slots = 0 if copy.finished and header is None else copy.slots
                if header and header.generation == copy.generation:  # It has grown since a rerun's first copy.
                    slots = max(slots, header.slots)
                return msgspec.structs.replace(copy, slots=slots, copies=(*copy.copies, key))
    return header


def read_slot(storage: Storage, header: Header, number: int) -> Slot:
    value = storage.get(f"{KEY}.{number}")
    if value is None or (slot := _parsed(value, Slot)).generation != header.generation:
        raise LookupError(f"slot {number} is missing or has expired")
    return slot


def store_rows(storage: Storage, text: str, most: int) -> list[Any]:
    """Hand rows to the XCom backend, and return what to keep in each of the slots that they take."""
    name, whole = f"{KEY}.{secrets.token_hex(8)}", {"rows": text}
    purge = storage.purge if storage.holds_data_elsewhere else None
    if (stored := packing.stored_whole(whole, most, partial(storage.store, name), purge)) is not None:
        return [stored]
    pieces = packing.pack(whole, name, keep=(), most=most)
    return [storage.store(f"{name}.{number}", piece) for number, piece in enumerate(pieces)]


def rows_of(pieces: Sequence[Any], crc: int) -> str:
    """Return the rows, given what the XCom backend has loaded for each of their slots."""
    value = packing.unpack(pieces)
    text = value.get("rows") if isinstance(value, dict) else None
    if not isinstance(text, str) or checksum(text) != crc:
        raise ValueError("its rows are missing or damaged")
    return text


def checksum(text: str) -> int:
    return zlib.crc32(text.encode())


def reference_in(stored: Any) -> Any:
    """Return None unless the XCom backend has something to purge."""
    return packing.reference_in(stored, "rows")


def _parsed(value: Any, kind: type[T]) -> T:
    if not isinstance(value, dict) or value.get("version") not in READABLE_VERSIONS:
        raise ValueError("it is damaged, or of a format version that this release does not know")
    return msgspec.convert(value, kind)
