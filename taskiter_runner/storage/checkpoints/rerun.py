"""The reruns that have been asked for, as the try that takes them over sees them."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import Any

from airflow.sdk.configuration import conf

from taskiter_runner.core import packing
from taskiter_runner.core.outcome_block import OWES_CALLBACK, OutcomeBlock
from taskiter_runner.sdk import xcoms
from taskiter_runner.sdk.background import in_background
from taskiter_runner.sdk.features import airflow_version
from taskiter_runner.sdk.masking import describe
from taskiter_runner.sdk.state import CheckpointStorage
from taskiter_runner.storage import reruns, xcom_access
from taskiter_runner.storage.checkpoints.stream import Storage
from taskiter_runner.storage.keys import PAGE_KEY
from taskiter_runner.storage.results.format import Account
from taskiter_runner.storage.results.keyed import whole_blocks

log = logging.getLogger("taskiter")

_LOOK_SECONDS = 0.2


class Rerun:
    """
    It is false unless one is asked for, and the task's latest clear was made for that.

    Raises unless it can read what is asked. A try that went on would keep the chosen items' results, or run every item.

    :param check_stop: Given by a try that is to run items, and so waits for receipts that may be on their way.
    """

    def __init__(self, storage: Storage, start: reruns.Start, check_stop: Callable[[], None] | None = None) -> None:
        self._storage = storage
        self._read_keys: set[str] = set()
        self._found: dict[str, reruns.Request] = {}
        for key in self._listed(start):
            with suppress(LookupError):  # Whoever asked has withdrawn it.
                self._found[key] = reruns.read(self._whole(key), reruns.Request)
        receipts = self._receipts(check_stop)
        if presumed := start.presumed_receipt():
            receipts |= {key: presumed for key, request in self._found.items() if not request.gets_receipt}
        by_try: dict[int, dict[str, reruns.Request]] = {}
        for key in receipts:
            by_try.setdefault(self._found[key].account.try_number, {})[key] = self._found[key]
        latest = by_try[max(by_try)] if by_try else {}
        is_due = any(start.follows(each.account, [receipts[key] for key in latest]) for each in latest.values())
        self.requests = latest if is_due else {}
        """By key."""
        self.is_unproven = not is_due and any(start.may_follow(receipts[key]) for key in latest)
        """The latest clear may have been made for a rerun, or may be a plain one that came right after that."""
        self.latest = latest
        """The requests that are due, or would be if that were proven."""
        is_plain_clear = not (is_due or self.is_unproven) and any(receipts[key].ti_id for key in latest)
        self._overtaken = {
            key: request
            for key, request in self._found.items()
            if key not in self.requests and (key in receipts or not request.gets_receipt)
            # A source may not give a chosen item again, which would then be lost for a request that does not count.
            if not (is_plain_clear and request.account.has_source)
        }

    def __bool__(self) -> bool:
        return bool(self.requests)

    @property
    def account(self) -> Account:
        """The one in which the items were chosen, also if the rerun `is_unproven`."""
        return next(iter(self.latest.values())).account

    @property
    def pending(self) -> list[Account]:
        """Those of all requests, also if their receipts are yet to come."""
        return [request.account for request in self._found.values()]

    @property
    def backend_pages(self) -> set[str]:
        """The XComs whose objects must outlast the start of the try."""
        if xcoms.is_default_backend() or airflow_version() != "3.3":
            return set()
        return {key for request in self._found.values() for key in request.copied if key.startswith(PAGE_KEY)}

    def copied_blocks(self) -> Iterator[OutcomeBlock]:
        """Yield the rows that the `account` was made from. They owe nothing any more. Raises `ResultUnavailable`."""
        blocks = whole_blocks(self.account.result, self.account.pushed, self._page)
        return (block.without_flags(OWES_CALLBACK) for block in blocks)

    def overtaken(self, taken_over: Container[str]) -> list[reruns.Request]:
        """Return the requests whose items were promised a run, and whose clear another has overtaken."""
        if self._found and not self:
            log.warning(
                "A rerun of chosen items was asked for, but the task's latest clear is not known to be the one made "
                "for that, so it runs as after a plain clear"
            )
        return [request for key, request in self._overtaken.items() if key not in taken_over]

    def remove(self, ti: Any) -> bool:
        """Once the checkpoint holds all that matters of it. Say whether that worked."""
        for key in {reruns.copy_key(key) for request in self._found.values() for key in request.copied}:
            if key not in self._read_keys:
                with suppress(Exception):
                    self._whole(key)  # For the keys of its pieces.
        lists = {key for each in self._found.values() for key in reruns.pending_keys(each.account.try_number)}
        removals = [in_background(self._storage.delete, key) for key in self._read_keys | lists]
        removals += [in_background(xcoms.delete, ti, key) for key in self.backend_pages]
        if errors := [error for removal in removals if (error := removal.exception())]:
            log.warning("The request for this rerun could not be removed in full: %s", describe(errors[0]))
        return not errors

    def _listed(self, start: reruns.Start) -> list[str]:
        keys: set[str] = set()
        for name in reruns.pending_keys(start.cleared_after):
            try:
                stored = self._storage.get(name)
            except Exception as error:
                raise RuntimeError(
                    f"the task state store can't say whether a rerun of chosen items is asked for: {describe(error)}"
                ) from error
            if stored is not None:
                self._read_keys.add(name)
                keys.update(reruns.read(stored, reruns.Pending).keys)
        return sorted(keys)

    def _receipts(self, check_stop: Callable[[], None] | None) -> dict[str, reruns.Receipt]:
        receipts: dict[str, reruns.Receipt] = {}
        awaited = {key for key, request in self._found.items() if request.gets_receipt}
        deadline = time.monotonic() + reruns.RECEIPT_SECONDS
        while True:
            is_last_look = time.monotonic() >= deadline
            for key in sorted(awaited - receipts.keys()):
                with suppress(LookupError):
                    receipts[key] = reruns.read(self._get(reruns.receipt_key(key)), reruns.Receipt)
            if is_last_look or check_stop is None or len(receipts) == len(awaited):
                return receipts
            check_stop()
            time.sleep(_LOOK_SECONDS)

    def _page(self, _task_id: str, key: str) -> Any:
        return packing.whole(self._copied(key), self._copied)

    def _copied(self, key: str) -> Any:
        return xcom_access.loaded(key, self._whole(reruns.copy_key(key))["stored"])

    def _whole(self, key: str) -> Any:
        return packing.whole(self._get(key), self._get)

    def _get(self, key: str) -> Any:
        if (value := self._storage.get(key)) is None:
            raise LookupError(f"{key} is missing from the task state store")
        self._read_keys.add(key)
        return value


def start_of(context: Any) -> reruns.Start:
    ti = context["ti"]
    return reruns.Start(str(ti.id), ti.try_number, ti.max_tries, ti.task.retries or 0, context["dag_run"].clear_number)


def is_state_store_custom() -> bool:
    return bool(conf.get("state_store", "backend", fallback=reruns.DATABASE_BACKEND) != reruns.DATABASE_BACKEND)


def pages_to_spare(context: Any, pages: set[str]) -> set[str]:
    with suppress(Exception):  # Then all are spared, for the next try to remove.
        storage = CheckpointStorage(context["ti"], context["task_state_store"])
        return set() if xcoms.is_default_backend() else Rerun(storage, start_of(context)).backend_pages
    return pages
