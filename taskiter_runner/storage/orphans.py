"""
The objects that a failed try's records have in the XCom backend, for the next try to delete. Nothing here raises.

Airflow 3.3 deletes them with the try's XComs. Airflow 3.4 would leave a copy of the results behind for each try.
"""

from __future__ import annotations

import logging
from typing import Any

from taskiter_runner.core import packing
from taskiter_runner.sdk import xcoms
from taskiter_runner.sdk.features import airflow_version
from taskiter_runner.sdk.masking import describe
from taskiter_runner.storage.checkpoints.stream import Storage

log = logging.getLogger("taskiter")

KEY = "taskiter.leftovers"
VERSION = 1


def note(storage: Storage, references: dict[str, Any]) -> None:
    """:param references: What the backend has made of each page, by its XCom key."""
    if references and _are_left():
        try:
            for key, piece in packing.keyed_pieces(KEY, {"version": VERSION, "references": references}):
                storage.set(key, piece)
        except Exception as error:
            log.warning("The records' objects will stay in the XCom backend after this try: %s", describe(error))


def purge(storage: Storage) -> None:
    try:
        if _are_left() and (first := storage.get(KEY)) is not None:
            references = packing.whole(first, storage.get)["references"]
            for key in (KEY, *packing.further_keys(first)):
                storage.delete(key)
            for key, reference in references.items():
                xcoms.purge(key, reference)
    except Exception as error:
        log.warning("The objects of an earlier try's records stay in the XCom backend: %s", describe(error))


def _are_left() -> bool:
    return not xcoms.is_default_backend() and airflow_version() != "3.3"
