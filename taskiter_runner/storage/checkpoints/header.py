"""A checkpoint's header: the manifest of its streams, and what their outcomes rest on."""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import Any

import msgspec

from taskiter_runner.sdk.background import in_background
from taskiter_runner.sdk.masking import describe
from taskiter_runner.storage.basis import Basis
from taskiter_runner.storage.checkpoints import stream
from taskiter_runner.storage.checkpoints.stream import Storage, Stream
from taskiter_runner.storage.keys import CHECKPOINT_KEY
from taskiter_runner.storage.legacy import checkpoints as legacy
from taskiter_runner.storage.resuming.stored import Losses

log = logging.getLogger("taskiter")

VERSION = 4


class Header(msgspec.Struct, frozen=True):
    version: int
    inputs: str
    code: str
    streams: tuple[Stream, ...] = ()
    """One for each try that has stored rows, in their order."""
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
    removed: tuple[Stream, ...] = ()
    """Set by `read_header`, for a finished checkpoint whose removal has begun. It may have been cut off."""

    @property
    def losses(self) -> Losses:
        return Losses(self.unflushed, self.voided)


def ended_key(try_number: int) -> str:
    return f"taskiter.ended.{try_number}"


def began_key(try_number: int) -> str:
    return f"taskiter.began.{try_number}"


def first_key(try_number: int) -> str:
    return f"taskiter.first.{try_number}"


def write_header(storage: Storage, key: str, header: Header) -> None:
    storage.set(key, msgspec.json.decode(msgspec.json.encode(header)))  # A tuple is no JSON to Airflow.


def read_header(storage: Storage, try_number: int) -> Header | None:
    """
    Return the latest that the tries before this one have written.

    The server may carry out a write late or twice, so what is under the header's own key may be old, or back after its
    removal. A try therefore copies its last header, and the first of a rerun, to a key that is written once. That wins.
    So does the copy of any try's first header over the header of an earlier try, as only that names its stream.
    """
    header = None if (value := storage.get(CHECKPOINT_KEY)) is None else _parsed(value)
    for number in range(try_number - 1, max(0, header.try_number - 1 if header else 0), -1):
        is_outdated = header is not None and header.try_number < number
        for key in (ended_key(number), began_key(number), *[first_key(number)] * is_outdated):
            if (value := storage.get(key)) is not None:
                copy = msgspec.structs.replace(copy := _parsed(value), copies=(*copy.copies, key))
                if copy.finished and header is None:
                    return msgspec.structs.replace(copy, streams=(), removed=copy.streams)
                return copy
    return header


def discard(storage: Storage, header: Header) -> None:
    """Remove a checkpoint, as far as the stores allow. It never raises."""
    try:
        unremoved = [each for each in header.removed if storage.get(each.key(0)) is not None]
        if header.streams or not header.finished:
            storage.delete(CHECKPOINT_KEY)
    except Exception as error:
        log.warning("A checkpoint's header could not be removed, and is left to expire: %s", describe(error))
        unremoved = []
    stream.remove(storage, [*unremoved, *header.streams])


def discard_any(storage: Storage, try_number: int) -> None:
    """For a try that has no items."""
    with suppress(Exception):  # What can't be read is of no use to a later try either.
        if earlier := read_header(storage, try_number):
            write_header(storage, ended_key(try_number), Header(VERSION, "", "", finished="empty"))
            discard(storage, earlier)
            delete_copies(storage, earlier)


def delete_copies(storage: Storage, header: Header) -> None:
    """Once a later copy is stored."""
    for deletion in [in_background(storage.delete, key) for key in header.copies]:
        deletion.exception()  # One that stays is never read again.


def _parsed(value: Any) -> Header:
    version = value.get("version") if isinstance(value, dict) else None
    if version != VERSION and not legacy.is_header(value):
        raise ValueError("it is damaged, or of a format version that this release does not know")
    return msgspec.convert(value if version == VERSION else legacy.upgraded_header(value), Header)
