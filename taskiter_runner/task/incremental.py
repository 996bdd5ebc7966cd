"""One try of an incremental task: its claim from the first to the last, and what it reports as removed."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Sequence
from itertools import compress
from typing import Any

from msgspec.structs import replace

from taskiter_runner.core.block import MOST_IN_A_BLOCK, Block
from taskiter_runner.core.keys import identity_of
from taskiter_runner.core.outcome_block import SUCCESS
from taskiter_runner.engine.feed import Upstream
from taskiter_runner.inputs.fingerprinter import Fingerprinter
from taskiter_runner.items.parent import Parent
from taskiter_runner.report.text import plural
from taskiter_runner.sdk import xcoms
from taskiter_runner.storage import claims, finals
from taskiter_runner.storage.checkpoints.checkpoint import Checkpoint
from taskiter_runner.storage.checkpoints.trust import Try
from taskiter_runner.storage.claims import Claim, Claims
from taskiter_runner.storage.keys import RECORDS_KEY, REMOVALS_KEY
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.results import writer
from taskiter_runner.storage.results.entries import Entries
from taskiter_runner.storage.results.fetching import fetch_for
from taskiter_runner.storage.results.format import VERSION, Handle, Removals, to_stored
from taskiter_runner.storage.results.pieces import INLINE_BYTES
from taskiter_runner.storage.resuming.stored import StoredOutcomes
from taskiter_runner.storage.segments import Cutter
from taskiter_runner.storage.xcom_access import XComWriter
from taskiter_runner.task import upstream_gaps
from taskiter_runner.task.earlier_runs import EarlierRuns
from taskiter_runner.task.job import Job
from taskiter_runner.task.steps import Steps

log = logging.getLogger("taskiter")

_GATHERING_SECONDS = 0.25
_FEWEST_AHEAD = 128


class Incremental:
    """For one thread at a time. Making it takes a few requests."""

    def __init__(self, parent: Parent) -> None:
        ti = parent.ti
        own = Claim(claims.VERSION, str(ti.id), 0, ti.run_id, ti.task_id, ti.map_index, ti.try_number, time.time())
        self.removed: int | None = None
        self.claims = Claims(ti.dag_id, parent.name, own)
        self.earlier = EarlierRuns(parent, self.claims)
        first = givers[-1].recipe if (givers := parent.recipe.key_givers) else parent.recipe
        self._key = Fingerprinter("name").digest(first.policy.key)[:12]
        """As in the `Conditions`."""
        self._writer = XComWriter(ti)
        self._parent = parent
        self._is_whole_task = ti.task_id == parent.name
        self._state = "ended"
        self.claims.own = replace(self.claims.own, after=self.earlier.history.after, key=self._key)

    def begin(self, job: Job, steps: Steps, ledger: Ledger, stored: StoredOutcomes) -> dict[str, str]:
        """Once the input is open. Return what a clear looks at in place of the upstream tasks' runs."""
        self.conditions, self._ledger, self._stored = steps.conditions(self._key), ledger, stored
        before = {"the task has run in another Dag run": self.earlier.history.digest}
        if job.share:
            self.claims.own = replace(self.claims.own, input=job.share.layout)
            before["the input or its number of shares has changed"] = job.share.layout
        return before

    def inherit(self, this: Try) -> None:
        self.earlier.load(self._ledger, self._stored, self._key, (self.conditions, this.basis.shared))

    def resume(self, checkpoint: Checkpoint, this: Try) -> None:
        """Once the checkpoint's rows have followed. A try may have run an item with another input, and left no row."""
        ledger, stored, self._checkpoint = self._ledger, self._stored, checkpoint
        if (checkpoint.header.basis or this.basis).upstreams != this.basis.upstreams:
            if len(stored) > stored.inherited:
                self._state = "outdated"
                # Its readers will get them as fresh, after those of a later run have had newer ones.
                for _, block in ledger.in_blocks(range(stored.inherited, len(stored)), ["records"]):
                    self.claims.touch([key for key in compress(block.keys, block.are_fresh()) if type(key) is str])
            else:
                checkpoint.change(basis=replace(checkpoint.header.basis or this.basis, upstreams=this.basis.upstreams))
        own = self.claims.own
        for claim in (each for each in self.earlier.others if each.instance == own.instance and each.touched):
            touched = claims.unpacked(claim.touched or b"")
            older = [row for row in range(stored.inherited, len(stored)) if stored.tries[row] < claim.try_number]
            for rows, block in ledger.in_blocks([row for row in older if stored.is_done(row)], ["records"]):
                named = zip(rows, block.filled(block.keys), strict=True)
                stored.void(row for row, key in named if claims.hash_of_key(str(key)) in touched)

    def claiming(self, upstream: Upstream) -> Claiming:
        """With no earlier key, it claims all keys, which takes one request."""
        takes_all = not (self._stored.inherited or self._parent.policy.max_items)
        return Claiming(upstream, self.claims, self._stored, takes_all=takes_all)

    def for_report(self) -> dict[str, Any]:
        return {"is_incremental": True, "earlier_run": self.earlier.run_id, "removed": self.removed}

    def conclude(self, *, is_read: bool, has_unnamed: bool = False) -> None:
        """
        Once the account is stored.

        :param is_read: Whether the input was read to its end, and each item has an outcome.
        """
        if 0 in self._checkpoint.header.voided:  # A resource has emptied the file that earlier runs wrote.
            self.claims.touch(None)
        if is_read and self._state == "ended" and self._is_whole_task:
            self.end_whole(self._ledger, self._stored, has_unnamed=has_unnamed)
        else:
            self.end(self._state, has_unnamed=has_unnamed)

    def collect(self, result: Handle, shares: Collection[int], layout: str) -> None:
        """For the collector of a spread task, in place of all those."""
        history, own = self.earlier.history, self.claims.own
        of_run = [each for each in self.earlier.others if each.run_id == own.run_id and each.name in history.after]
        parts = [each for each in of_run if each.map_index in shares and not history.is_superseded(each)]
        self.claims.own = replace(own, input=layout)
        is_latest = len(parts) == len(shares) and all((each.state, each.input) == ("ended", layout) for each in parts)
        if self._parent.policy.max_items or not is_latest:
            return self.end("ended")
        after = frozenset.intersection(*(each.after for each in parts)) | {each.name for each in of_run}
        ledger, stored = Ledger(range(0)), StoredOutcomes(range(0), result.items)
        self.earlier.load(ledger, stored, self._key, None, among=after)
        for reader in Entries(result, fetch_for(result)).records.values() if stored else ():
            for block in reader:
                stored.settle(stored.rows_for(Block(block.indexes, keys=block.keys)))
        names, has_unnamed = frozenset(each.name for each in parts), any(each.has_unnamed for each in parts)
        self.end_whole(ledger, stored, has_unnamed=has_unnamed, after=after, shares=names)

    def end(self, state: str, **changes: Any) -> None:
        """Once its account is stored, for a try that removes nothing."""
        if self._is_whole_task:  # For a share, that is up to the collector.
            self._store_removals(self._empty(), self._empty())
        self.claims.write(state=state, runs=self.earlier.ended_runs, **changes)
        self.claims.remove([])

    def end_whole(self, ledger: Ledger, stored: StoredOutcomes, *, has_unnamed: bool, **changes: Any) -> None:
        """The same if the input was read to its end, and each of its keys is settled in ``stored``."""
        unreached = stored.unreached()
        gaps = upstream_gaps.of(self._parent) if unreached else upstream_gaps.Gaps()
        if gaps.cut:
            log.info("Nothing counts as removed, as %s", gaps.cut)
            return self.end("ended", **changes)
        removed, absent, keys = list[int](), list[int](), list[str]()
        why = "an item has failed before its key was known" if has_unnamed else gaps.unnamed
        for rows, block in ledger.in_blocks(unreached, ["records"]):
            for row, key in zip(rows, map(str, block.keys), strict=True):
                is_spared = why or (gaps.keys and identity_of(key) in gaps.keys)
                (absent if is_spared else removed).append(row)
                keys += [] if is_spared or len(keys) > claims.MOST_TOUCHED else [key]
        if absent:
            why = why or "their items have failed upstream"
            log.warning("%s left the input, and not yet counted as removed: %s", plural(len(absent), "key"), why)
        if unknown := self.earlier.unknown:
            log.warning("Nobody knows what has been removed, as %s. A task that reads it will fail", unknown)
        self.claims.touch(keys)
        self._store_removals(self._written(removed, ledger), self._written(absent, ledger), unknown)
        self.claims.write(**{"state": "whole", "runs": self.earlier.ended_runs, **changes})
        self.removed = None if unknown else len(removed)
        try:
            outdated = self.earlier.history.removable(self.claims.others())
        except Exception:  # A later run removes them.
            outdated = []
        self.claims.remove(outdated)

    def _empty(self) -> Handle:
        return Handle(VERSION, self._parent.ti.dag_id, self._parent.ti.run_id, self._parent.name, 0, has_names=True)

    def _written(self, rows: Sequence[int], ledger: Ledger) -> Handle:
        handle, cutter = self._empty(), Cutter()

        def store(blocks: Sequence[Any]) -> None:
            for block in blocks:
                inline = INLINE_BYTES if len(block) == len(rows) else 0
                records, values, inputs = (
                    writer.store_block(self._writer, block, part, inline_up_to=inline)
                    for part in ("records", "values", "inputs")
                )
                handle.records.setdefault("success", []).extend(records)
                handle.inputs.setdefault("success", []).extend(inputs)
                handle.values += values

        for _, block in ledger.in_blocks(rows, ("records", "values", "inputs")):
            indexes, handle.items = list(range(handle.items, handle.items + len(block))), handle.items + len(block)
            block = replace(block, indexes=indexes, states=[SUCCESS] * len(block), steps=[], faults=[], assets=[])
            store(cutter.add(block))
        store(cutter.rest())
        return handle

    def _store_removals(self, removed: Handle, absent: Handle, unknown: str | None = None) -> None:
        ti = self._parent.ti
        removals = Removals(VERSION, ti.try_number, ti.map_index, removed, absent, unknown)
        stored = self._writer.shrunk(
            to_stored(removals), keep=("version", "try_number", "map_index"), under=RECORDS_KEY
        )
        if ti.try_number > 1:
            finals.keep(ti, REMOVALS_KEY, stored)
        xcoms.put_stored(ti, REMOVALS_KEY, stored)


class Claiming:
    """Holds back the items that have to run until their keys are claimed. It gathers them, so that few requests do."""

    def __init__(self, upstream: Upstream, own: Claims, stored: StoredOutcomes, *, takes_all: bool) -> None:
        self.has_kept = False
        self._upstream = upstream
        self._claims, self._stored, self._takes_all = own, stored, takes_all
        self._gathered: list[Block] = []
        self._count, self._since = 0, 0.0
        self._is_over = False

    def next_block(self, ahead: int, most: int) -> Block | None:
        if self._is_over:
            return None
        is_claimed = (self._takes_all or self._claims.own.touched is None) and not self._gathered
        block = self._upstream.next_block(ahead if is_claimed else max(ahead, _FEWEST_AHEAD), most)
        self._is_over, self.has_kept = block is None, self._upstream.has_kept
        if block:
            self._claims.add(self._stored.new_keys(block))
        if is_claimed:
            self._claims.touch(None if block else ())
            return block
        if block:
            self._since = self._since if self._gathered else time.monotonic()
            self._gathered.append(block)
            self._count += len(block)
        is_due = self._is_over or self._count >= MOST_IN_A_BLOCK or time.monotonic() >= self._since + _GATHERING_SECONDS
        if not (self._gathered and is_due):
            return Block([])
        block, self._gathered, self._count = Block.joined(self._gathered), [], 0
        self._claims.touch([key for key in block.keys if type(key) is str])
        return block

    def halt(self) -> None:
        self._upstream.halt()
