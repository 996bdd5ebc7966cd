"""Removing a checkpoint and its objects in the XCom backend, as far as the stores allow. Nothing here raises."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from taskiter_runner.sdk.background import in_background
from taskiter_runner.sdk.masking import describe
from taskiter_runner.storage.checkpoints.slots import (
    KEY,
    VERSION,
    Header,
    Storage,
    ended_key,
    read_header,
    read_slot,
    reference_in,
    write_header,
)

log = logging.getLogger("taskiter")


def discard_any(storage: Storage, try_number: int) -> None:
    """For a try that has no items."""
    with suppress(Exception):  # What can't be read is of no use to a later try either.
        if earlier := read_header(storage, try_number):
            write_header(storage, ended_key(try_number), Header(VERSION, "", "", "", finished="empty"))
            discard(storage, earlier)
            delete_copies(storage, earlier)


def delete_copies(storage: Storage, header: Header) -> None:
    """Once a later copy is stored."""
    for deletion in [in_background(storage.delete, key) for key in header.copies]:
        deletion.exception()  # One that stays is never read again.


def discard(storage: Storage, earlier: Header) -> None:
    """Remove the checkpoint of an earlier try."""
    slots = []
    for number in range(earlier.slots if storage.holds_data_elsewhere else 0):
        try:
            slot = read_slot(storage, earlier, number)
        except Exception as error:
            log.debug("An old checkpoint's slot can't be read: %s", describe(error))
        else:
            slots.append((slot.serial, slot.replaces, reference_in(slot.stored)))
    if slots:
        purge_again(storage, max(slots, key=lambda slot: slot[0])[1])
    purge(storage, [reference for _, _, reference in slots])
    delete_keys(storage, earlier.slots)


def delete_keys(storage: Storage, slots: int) -> None:
    for keys in ([KEY], [f"{KEY}.{number}" for number in range(slots)]):
        deletions = [in_background(storage.delete, key) for key in keys]
        if errors := [error for deletion in deletions if (error := deletion.exception())]:
            log.warning("A checkpoint could not be removed, and is left to expire: %s", describe(errors[0]))


def purge(storage: Storage, references: Iterable[Any]) -> None:
    for reference in references:
        try:
            if reference is not None:
                storage.purge(reference)
        except Exception as error:
            log.warning("The XCom backend could not delete part of a checkpoint: %s", describe(error))


def purge_again(storage: Storage, references: Iterable[Any]) -> None:
    for reference in references:
        with suppress(Exception):  # Most likely it has gone already.
            storage.purge(reference)
