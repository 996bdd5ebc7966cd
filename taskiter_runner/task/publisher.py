"""Keeping the try's account up to date in its XComs, so that its records can be read however it ends."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from taskiter_runner import options
from taskiter_runner.core.extent import packed
from taskiter_runner.core.outcome_block import CODES, SUCCESS
from taskiter_runner.items.parent import Parent
from taskiter_runner.sdk import xcoms
from taskiter_runner.sdk.masking import describe
from taskiter_runner.sdk.state import CheckpointStorage
from taskiter_runner.sdk.upstreams import is_in_loop
from taskiter_runner.storage import finals, orphans
from taskiter_runner.storage.checkpoints.rerun import is_state_store_custom
from taskiter_runner.storage.checkpoints.trust import Try
from taskiter_runner.storage.keys import RECORDS_KEY
from taskiter_runner.storage.results import keyed
from taskiter_runner.storage.results.format import (
    ACCOUNT_FIELDS,
    FINISHED_STATES,
    VERSION,
    Account,
    Conditions,
    Handle,
    Link,
    to_stored,
)
from taskiter_runner.storage.results.sections import Sections
from taskiter_runner.storage.row_index import RowIndex
from taskiter_runner.storage.segments import Part
from taskiter_runner.storage.xcom_access import XComWriter
from taskiter_runner.task import handles
from taskiter_runner.task.recorder import Recorder
from taskiter_runner.task.saver import Saver

log = logging.getLogger("taskiter")

_LONGEST_INTERVAL = 15.0
_BYTES_WORTH_A_LOOK = 100_000
_WORK_PER_UPDATE = 20
"""Updating the account of a try that is running takes at most one part in so many of the time."""


class Publisher:
    """
    Any thread may call `publish`. Until one does, a thread of its own stores the account now and then.

    :param is_share: The collector's handle has the links of all shares, so none of those is inline.
    :param has_names: Whether items may have keys or labels.
    """

    def __init__(
        self,
        parent: Parent,
        recorder: Recorder,
        saver: Saver,
        this_try: Try,
        conditions: Conditions | None,
        *,
        is_share: bool,
        has_names: bool,
    ) -> None:
        self._parent = parent
        self._recorder = recorder
        self._saver = saver
        self._try, self._conditions = this_try, conditions
        self.is_published = False
        """Whether the account of the try's end is stored."""
        self._references: dict[str, Any] = {}
        self._is_share = is_share
        self._node = parent.node.dag.get_task(parent.name)
        """For a share, its collector."""
        self._has_names = has_names
        self._xcoms = XComWriter(parent.ti, self._check_stop)
        self._values = self._sections_of(SUCCESS, "values")
        self._records = {state: self._sections_of(code, "records") for state, code in CODES.items()}
        self._inputs = {state: self._sections_of(code, "inputs") for state, code in CODES.items()}
        self._sections = [self._values, *self._records.values(), *self._inputs.values()]
        self.pushed: dict[str, list[Link]] = {}
        """By XCom key, once the account of a finished try, or of a setup's, is stored."""
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._outlasts_stop = False
        parent.stop.thread("records", self._update_now_and_then)

    def publish(self, state: str, error: str | None = None, *, outlasts_stop: bool = False) -> Handle:
        """Store the account of a try that has ended, and return the handle in it."""
        self._closed.set()
        with self._lock:
            self._outlasts_stop, self.is_published = outlasts_stop, False
            self._recorder.cut_last_rows()
            self._recorder.ledger.mask_again(0, self._recorder.ledger.end)
            is_setup = self._node.is_setup  # However it ends, its teardown reads what there is.
            if (state in FINISHED_STATES or is_setup or self._conditions) and (keys := self._recorder.totals.keys):
                self.pushed = self.write_pushed(self.pushes(), keys)
            handle = self._store(state, error)
            self.is_published = True
            if state not in FINISHED_STATES and (references := self._xcoms.references | self._references):
                orphans.note(CheckpointStorage(self._parent.ti, self._parent.context["task_state_store"]), references)
            if is_setup and state == "failed" and not (self._is_share or outlasts_stop):
                handles.push_handles(self._parent, handles.Results(handle, self.pushed))
            return handle

    @property
    def unstored(self) -> int:
        """How many of the successes have a result that is yet to be stored. Any thread may ask."""
        return self._recorder.totals.succeeded - self._values.rows if self._recorder.ledger.has("values") else 0

    def pushes(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield what the items have pushed, in index order."""
        for block in self._recorder.ledger.in_order(None, "pushes"):
            yield from ((index, pushed) for index, pushed in zip(block.indexes, block.pushes, strict=False) if pushed)

    def write_pushed(self, in_order: Iterable[tuple[int, dict[str, str]]], keys: Collection[str]) -> keyed.ByKey:
        """Store what some items have pushed under some XCom keys, or under any if those are many."""
        parent, is_all = self._parent, len(keys) > keyed.MOST_SEPARATE

        def wanted(pushed: dict[str, str]) -> dict[str, str]:
            return {key: text for key, text in pushed.items() if (is_all or key in keys) and key != xcoms.RETURN_KEY}

        # Airflow gathers a key from the instances of a group or the passes of a loop, so there each needs an XCom.
        combines = is_all and not (parent.is_in_mapped_group or is_in_loop(self._node))
        pushes = ((index, wanted(pushed)) for index, pushed in in_order)
        writer = XComWriter(parent.ti, self._check_stop)
        links = keyed.write(writer, pushes, combines=combines, may_inline=not self._is_share)
        self._references |= writer.references
        return links

    def _sections_of(self, state: int, part: Part) -> Sections:
        return Sections(state, part, self._recorder.ledger, self._xcoms, may_inline=not self._is_share)

    def _store(self, state: str, error: str | None = None) -> Handle:
        ti, extent = self._parent.ti, self._recorder.totals.extent
        header = self._saver.checkpoint.header
        index = RowIndex(extent.possible) if self._saver.distrust() else self._recorder.standing_rows(header.losses)
        for sections in self._sections:
            sections.refresh(index)
        is_known, indexes = extent.is_known, extent.indexes  # Only now, so that they cover all that is stored.
        handle = Handle(VERSION, ti.dag_id, ti.run_id, self._parent.name, extent.total if is_known else indexes.stop)
        handle.values, handle.has_names = self._values.links, self._has_names
        handle.records = {each: links for each, sections in self._records.items() if (links := sections.links)}
        handle.inputs = {each: links for each, sections in self._inputs.items() if (links := sections.links)}
        account = Account(
            version=VERSION,
            state=state,
            try_number=ti.try_number,
            ti_id=str(ti.id),
            start=indexes.start,
            stop=indexes.stop,
            own=packed(indexes),
            is_total_known=is_known,
            result=handle,
            pushed=self.pushed,
            inputs=header.inputs,
            code=self._try.code,
            loop_pass=loop.index if (loop := self._parent.context.get("loop")) else None,
            clear_number=self._parent.context["dag_run"].clear_number,
            has_source=self._try.has_source,
            has_custom_state_store=is_state_store_custom(),
            basis=header.basis,
            map_index=ti.map_index,
            error=error,
            steps=[step.name for step in group.steps] if (group := self._parent.recipe.group) else [],
            conditions=self._conditions,
        )
        stored = self._xcoms.shrunk(to_stored(account), keep=ACCOUNT_FIELDS, under=RECORDS_KEY)
        self._check_stop()
        if state != "running":
            finals.keep(ti, RECORDS_KEY, stored)
        xcoms.put_stored(ti, RECORDS_KEY, stored)
        names = {link.name for sections in self._sections for link in sections.links}
        self._xcoms.remove_all_but({*names, stored.get("packed", {}).get("name")})
        return handle

    def _update_now_and_then(self) -> None:
        ledger, began = self._recorder.ledger, time.monotonic()
        shortest = min(max(options.checkpoint_seconds(), 0.5), _LONGEST_INTERVAL)
        due, updated_at, worked_at, has_warned = began + shortest, -1, 0, False
        while not self._closed.wait(0.05 if worked_at >= 0 else 0):
            self._check_stop()
            now, end = time.monotonic(), ledger.rows + self._recorder.totals.finished
            try:
                with self._lock:
                    if self._closed.is_set():
                        return
                    if worked_at < 0 or ledger.end - worked_at >= _BYTES_WORTH_A_LOOK:
                        worked_at = size = ledger.end
                        # One section each, so that the last publication need not wait for many.
                        worked_at = -1 if sum(sections.work_ahead(1) for sections in self._sections) else size
                    if now >= due and end != updated_at and (worked_at >= 0 or now >= due + _LONGEST_INTERVAL):
                        due = now + _LONGEST_INTERVAL
                        self._store("running")
                        interval = min(max(shortest, (now - began) / 30), _LONGEST_INTERVAL)
                        due, updated_at = now + max(interval, _WORK_PER_UPDATE * (time.monotonic() - now)), end
            except Exception as error:
                if not has_warned:
                    log.warning("The items' records could not be stored, and will be later: %s", describe(error))
                has_warned = True

    def _check_stop(self) -> None:
        if not self._outlasts_stop:
            self._parent.stop.check()
