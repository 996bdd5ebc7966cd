"""The reruns that have been asked for, as the try that takes them over sees them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from taskiter_runner.core import packing
from taskiter_runner.sdk import xcoms
from taskiter_runner.sdk.background import in_background
from taskiter_runner.sdk.features import airflow_version
from taskiter_runner.sdk.masking import describe
from taskiter_runner.sdk.state import CheckpointStorage
from taskiter_runner.storage import notes, parcels, reruns, rows
from taskiter_runner.storage.checkpoints.slots import Storage
from taskiter_runner.storage.marks import PAGE_KEY
from taskiter_runner.storage.results.entries import Entries, Entry
from taskiter_runner.storage.results.format import Account
from taskiter_runner.storage.results.pages import Pages

log = logging.getLogger("taskiter")

_RESTORED_AT_ONCE = 1_000_000


class Rerun:
    """
    It is false if none is asked for.

    Raises unless it can read what is asked. A try that went on would keep the chosen items' results, or run every item.
    """

    def __init__(self, storage: Storage) -> None:
        self.requests: dict[str, reruns.Request] = {}
        """By key."""
        self._storage = storage
        self._read_keys: set[str] = set()
        try:
            stored = storage.get(reruns.PENDING_KEY)
        except Exception as error:
            raise RuntimeError(
                f"the task state store can't say whether a rerun of chosen items is asked for: {describe(error)}"
            ) from error
        if stored is not None:
            self._read_keys.add(reruns.PENDING_KEY)
            for key in _parsed(stored, reruns.Pending).keys:
                with suppress(LookupError):  # Whoever asked has withdrawn it.
                    self.requests[key] = _parsed(self._whole(key), reruns.Request)

    def __bool__(self) -> bool:
        return bool(self.requests)

    @property
    def account(self) -> Account:
        return max((request.account for request in self.requests.values()), key=lambda account: account.try_number)

    @property
    def backend_pages(self) -> set[str]:
        """The XComs whose objects must outlast the start of the try."""
        if xcoms.is_default_backend() or airflow_version() != "3.3":
            return set()
        return {key for request in self.requests.values() for key in request.copied if key.startswith(PAGE_KEY)}

    def copied_rows(self, check_stop: Callable[[], None]) -> Iterator[str]:
        """Yield the rows that the `account` was made from, many at a time. Raises `ResultUnavailable`."""
        account = self.account
        entries = Entries(account.result, self._page)
        pushed = {key: Pages(parts, self._page) for key, parts in account.pushed.items()}
        some, size = [], 0
        for mark, entry in ((mark, entry) for state, mark in rows.MARK_OF.items() for entry in entries.all(state)):
            some.append(row := _row(entry, mark, entries, pushed))
            if (size := size + len(row)) > _RESTORED_AT_ONCE:
                check_stop()
                yield "".join(some)
                some, size = [], 0
        yield "".join(some)

    def remove(self, ti: Any) -> bool:
        """Once the checkpoint holds all that matters of it. Say whether that worked."""
        for key in {reruns.copy_key(key) for request in self.requests.values() for key in request.copied}:
            if key not in self._read_keys:
                with suppress(Exception):
                    self._whole(key)  # For the keys of its pieces.
        removals = [in_background(self._storage.delete, key) for key in self._read_keys]
        removals += [in_background(xcoms.delete, ti, key) for key in self.backend_pages]
        if errors := [error for removal in removals if (error := removal.exception())]:
            log.warning("The request for this rerun could not be removed in full: %s", describe(errors[0]))
        return not errors

    def _page(self, _task_id: str, key: str) -> Any:
        return packing.whole(self._copied(key), self._copied)

    def _copied(self, key: str) -> Any:
        return parcels.loaded(key, self._whole(reruns.copy_key(key))["stored"])

    def _whole(self, key: str) -> Any:
        return packing.whole(self._get(key), self._get)

    def _get(self, key: str) -> Any:
        if (value := self._storage.get(key)) is None:
            raise LookupError(f"{key} is missing from the task state store")
        self._read_keys.add(key)
        return value


def pages_to_spare(ti: Any, accessor: Any, pages: set[str]) -> set[str]:
    with suppress(Exception):  # Then all are spared, for the next try to remove.
        return set() if xcoms.is_default_backend() else Rerun(CheckpointStorage(ti, accessor)).backend_pages
    return pages


def _row(entry: Entry, mark: str, entries: Entries, pushed: dict[str, Pages]) -> str:
    own = {key: text for key, pages in pushed.items() if (text := pages.find(entry.index)) is not None}
    row = rows.write(entry.index, int(entry.fingerprint, 16), entries.value_of(entry) or mark, own)
    ending = [*notes.encode([entry.note]), *filter(None, [entries.input_of(entry)])]
    return rows.SEPARATOR.join([rows.with_assets(row, entry.assets), *ending]) + "\n"


def _parsed(value: Any, kind: Any) -> Any:
    if not isinstance(value, dict) or value.get("version") != reruns.VERSION:
        raise ValueError(
            "a rerun was asked for in a form that this worker's airflow-taskiter does not know; upgrade it"
        )
    return msgspec.convert(value, kind)
