"""Keeping the try's account up to date in its XComs, so that its records can be read however it ends."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Collection, Iterable

from taskiter_runner import options
from taskiter_runner.items.parent import Parent
from taskiter_runner.sdk import xcoms
from taskiter_runner.sdk.masking import describe
from taskiter_runner.sdk.state import CheckpointStorage
from taskiter_runner.sdk.upstreams import is_in_loop
from taskiter_runner.storage import finals, leftovers, rows
from taskiter_runner.storage.checkpoints.rerun import is_state_store_custom
from taskiter_runner.storage.checkpoints.trust import Try
from taskiter_runner.storage.ledger import CODES
from taskiter_runner.storage.keys import RECORDS_KEY
from taskiter_runner.storage.xcom_access import XComWriter
from taskiter_runner.storage.results import keyed
from taskiter_runner.storage.results.format import (
    ACCOUNT_FIELDS,
    FINISHED_STATES,
    VERSION,
    Account,
    Handle,
    Part,
    to_stored,
)
from taskiter_runner.storage.results.shelf import SECTION_BYTES, Shelf
from taskiter_runner.task import publish
from taskiter_runner.task.recorder import Recorder

log = logging.getLogger("taskiter")

_LONGEST_INTERVAL = 15.0
_WORK_PER_UPDATE = 20
"""Updating the account of a try that is running takes at most one part in so many of the time."""


class Publisher:
    """
    Any thread may call `publish`. Until one does, a thread of its own stores the account now and then.

    :param is_share: The collector's handle lists the parts of all shares, and would grow with pages inside them.
    :param has_names: Whether items may have keys or labels.
    """

    def __init__(self, parent: Parent, recorder: Recorder, this_try: Try, *, is_share: bool, has_names: bool) -> None:
        self._parent = parent
        self._recorder = recorder
        self._try = this_try
        self._is_share = is_share
        self._node = parent.node.dag.get_task(parent.name)
        """For a share, its collector."""
        self._has_names = has_names
        self._parcels = XComWriter(parent.ti, self._check_stop)
        self._shelves = {
            state: Shelf(state, recorder.ledger, self._parcels, may_inline=not is_share) for state in CODES
        }
        self.pushed: dict[str, list[Part]] = {}
        """By XCom key, once the account of a finished try, or of a setup's, is stored."""
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._outlasts_stop = False
        parent.stop.thread("records", self._update_now_and_then)

    def publish(self, state: str, error: str | None = None, *, outlasts_stop: bool = False) -> Handle:
        """Store the account of a try that has ended, and return the handle in it."""
        self._closed.set()
        with self._lock:
            self._outlasts_stop = outlasts_stop
            is_setup = self._node.is_setup  # However it ends, its teardown reads what there is.
            if (state in FINISHED_STATES or is_setup) and (keys := self._recorder.totals.keys):
                self.pushed = self.write_pushed(self._recorder.ledger.in_order(), keys)
            handle = self._store(state, error)
            if state not in FINISHED_STATES and (references := self._parcels.references):
                leftovers.note(CheckpointStorage(self._parent.ti, self._parent.context["task_state_store"]), references)
            if is_setup and state == "failed" and not (self._is_share or outlasts_stop):
                publish.push_handles(self._parent, publish.Results(handle, self.pushed))
            return handle

    def write_pushed(self, in_order: Iterable[tuple[int, str]], keys: Collection[str]) -> dict[str, list[Part]]:
        """Store what some rows have under some XCom keys, or under any if those are many. Return the parts by key."""
        parent, is_all = self._parent, len(keys) > keyed.MOST_SEPARATE

        def pushed_in(row: str) -> dict[str, str]:
            pairs = rows.pushed_in(rows.extras_of(row))
            return {key: text for key, text in pairs if (is_all or key in keys) and key != xcoms.RETURN_KEY}

        # Airflow gathers a key from the instances of a group or the passes of a loop, so there each needs an XCom.
        combines = is_all and not (parent.is_in_mapped_group or is_in_loop(self._node))
        pushes = ((index, pushed_in(row)) for index, row in in_order)
        return keyed.write(
            XComWriter(parent.ti, self._check_stop), pushes, combines=combines, may_inline=not self._is_share
        )

    def _store(self, state: str, error: str | None = None) -> Handle:
        ti, extent, places, shelves = (
            self._parent.ti,
            self._recorder.totals.extent,
            self._recorder.places(),
            self._shelves,
        )
        for shelf in shelves.values():
            shelf.refresh(places)
        is_known, indexes = extent.is_known, extent.indexes  # Only now, so that they cover all that is on the shelves.
        notes = {each: parts for each, shelf in shelves.items() if (parts := shelf.parts("notes"))}
        inputs = {each: parts for each, shelf in shelves.items() if (parts := shelf.parts("inputs"))}
        values, total = shelves["success"].parts("values"), extent.total if is_known else indexes.stop
        handle = Handle(
            VERSION, ti.dag_id, ti.run_id, self._parent.name, total, values, [], notes, inputs, self._has_names
        )
        header = self._recorder.checkpoint.header
        account = Account(
            version=VERSION,
            state=state,
            try_number=ti.try_number,
            ti_id=str(ti.id),
            start=indexes.start,
            stop=indexes.stop,
            is_total_known=is_known,
            result=handle,
            pushed=self.pushed,
            inputs=header.inputs,
            code=self._try.code,
            loop_pass=loop.index if (loop := self._parent.context.get("loop")) else None,
            clear_number=self._parent.context["dag_run"].clear_number,
            has_source=self._parent.recipe.inputs.source is not None,
            has_custom_state_store=is_state_store_custom(),
            basis=header.basis,
            map_index=ti.map_index,
            error=error,
        )
        stored = self._parcels.shrunk(to_stored(account), keep=ACCOUNT_FIELDS, under=RECORDS_KEY)
        self._check_stop()
        if state != "running":
            finals.keep(ti, RECORDS_KEY, stored)
        xcoms.put_stored(ti, RECORDS_KEY, stored)
        names = {part.name for parts in (values, *notes.values(), *inputs.values()) for part in parts}
        self._parcels.remove_all_but({*names, stored.get("packed", {}).get("name")})
        return handle

    def _update_now_and_then(self) -> None:
        ledger, began = self._recorder.ledger, time.monotonic()
        shortest = min(max(options.checkpoint_seconds(), 0.5), _LONGEST_INTERVAL)
        due, updated_at, worked_at, has_warned = began + shortest, -1, 0, False
        while not self._closed.wait(0.05):
            self._check_stop()
            now, end = time.monotonic(), ledger.end + self._recorder.totals.finished
            try:
                with self._lock:
                    if self._closed.is_set():
                        return
                    if now >= due and end != updated_at:
                        due = now + _LONGEST_INTERVAL
                        self._store("running")
                        interval = min(max(shortest, (now - began) / 30), _LONGEST_INTERVAL)
                        due, updated_at = now + max(interval, _WORK_PER_UPDATE * (time.monotonic() - now)), end
                    elif ledger.end - worked_at > SECTION_BYTES // 8:
                        worked_at = ledger.end
                        for shelf in self._shelves.values():
                            shelf.work_ahead()
            except Exception as error:
                if not has_warned:
                    log.warning("The items' records could not be stored, and will be later: %s", describe(error))
                has_warned = True

    def _check_stop(self) -> None:
        if not self._outlasts_stop:
            self._parent.stop.check()
