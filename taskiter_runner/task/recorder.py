"""Taking outcomes from whoever has them, and entering them in the ledger a block at a time."""

from __future__ import annotations

import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, islice, repeat

from msgspec.structs import replace

from taskiter_runner.core import fingerprint
from taskiter_runner.core.backpressure import Backpressure
from taskiter_runner.core.block import Block
from taskiter_runner.core.outcome import FailedItem, Fault, Outcome
from taskiter_runner.core.outcome_block import (
    CALLED_BACK,
    FAILED,
    HAS_PUSHES,
    OWES_CALLBACK,
    OWES_FLUSH,
    SKIPPED,
    SUCCESS,
    OutcomeBlock,
)
from taskiter_runner.engine.children import GroupSignalDoubt
from taskiter_runner.engine.item_outcomes import Progress
from taskiter_runner.items.builder import Builder
from taskiter_runner.report.reporter import Reporter
from taskiter_runner.report.text import plural
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.resuming.stored import EARLIER_RUN, HAS_EXTRAS, UNANNOUNCED, Losses, StoredOutcomes
from taskiter_runner.storage.row_index import RowIndex
from taskiter_runner.storage.segments import MOST_ROWS, Cutter
from taskiter_runner.task.followups import Followup, Followups
from taskiter_runner.task.lanes import Lanes
from taskiter_runner.task.listing import Listing
from taskiter_runner.task.rows import RowMaker, label_of_failure
from taskiter_runner.task.totals import Totals

_SECONDS_BETWEEN_BLOCKS = 0.02
_MOST_WAITING_BYTES = 8_000_000
"""With more than this in the outcomes that wait, no more items start until they are recorded."""
_ROW_BYTES, _FAILURE_BYTES = 1000, 250_000
"""What they count for. An error may hold the whole document that it is about."""


class Recorder:
    """
    Any thread may call any method. `add` and `keep` never wait; a thread of its own does the work.

    :param listing: If the input is a source.
    """

    def __init__(
        self,
        builder: Builder,
        ledger: Ledger,
        stored: StoredOutcomes,
        totals: Totals,
        reporter: Reporter,
        listing: Listing | None = None,
        lanes: Lanes | None = None,
    ) -> None:
        parent = builder.parent
        self.ledger = ledger
        self.totals = totals
        self.followups = Followups(parent, self._row_of, self._settle_callback)
        self.pressure = Backpressure()
        self.is_behind: Callable[[], bool] = lambda: False
        """Says whether what comes after the ledger has fallen behind."""
        self.closed = threading.Event()
        self._try_number = parent.ti.try_number
        self._labels = builder.labels
        self._rows = RowMaker(builder)
        self._stored, self._reporter, self._listing = stored, reporter, listing
        self._lanes, self._flow = lanes, lanes.flow if lanes else None
        self._progress: dict[int, list[Progress]] = {}
        """By index, what the items in flight have got done since the last cut."""
        self._outcomes: deque[Outcome] = deque()
        self._resolved: deque[tuple[Block, list[Followup], list[int | None]]] = deque()
        self._waiting_bytes = 0
        self._has_work = threading.Event()
        self._writing = threading.Lock()
        self._successes, self._others = Cutter(), Cutter()
        """Apart, so that a segment of successes can serve the result as it is."""
        self._own_rows_from = ledger.rows
        self._unflushed = array("i")
        self._repeated = 0
        self._is_sealed = False
        has_threads = any(each.policy.run_in != "process" for each in parent.recipe.of_steps)
        # A worker process is in a group of its own.
        self._doubt = GroupSignalDoubt(parent.stop.was_signalled) if has_threads else None
        self._thread = parent.stop.thread("recorder", self._run)

    def add(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)
        values, errors = outcome.values, outcome.errors
        if len(values) == 1 and not (errors or outcome.pushed):
            self._waiting_bytes += _ROW_BYTES + len(values[0] or "")
        else:
            texts = [*filter(None, values), *(outcome.pushed or {}).values()]
            self._waiting_bytes += _ROW_BYTES * len(values) + sum(map(len, texts)) + _FAILURE_BYTES * bool(errors)
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            self._hurry()

    def keep(self, kept: Block, owed: list[Followup], not_kept: list[int | None]) -> None:
        """Let some items have their stored rows. Those of the others no longer stand, as they will run."""
        self._resolved.append((kept, owed, not_kept))
        self._waiting_bytes += _ROW_BYTES * len(kept)
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            self._hurry()

    def expect(self, items: Block) -> None:
        """They are about to run."""
        self._reporter.expect(items)

    def close(self) -> None:
        """Record what has been added, and nothing after it."""
        self.closed.set()
        self._has_work.set()
        self._thread.join()

    @property
    def has_uncut_rows(self) -> bool:
        return bool(self._successes or self._others or self._progress)

    def cut(self) -> list[Followup]:
        """Put every row so far into the ledger. Return the callbacks that may run once that is stored."""
        with self._writing:
            self._append([*self._successes.rest(), *self._others.rest()])
            if self._listing:
                self._append_at_once(self._listing.unfinished_rows(is_last=self._is_sealed))
            if progress := [each for of_item in self._progress.values() for each in of_item]:
                self._append_at_once(self._rows.of_progress(progress))
                self._progress = {}
            return self.followups.take_waiting()

    @property
    def awaits_flush(self) -> bool:
        return bool(self._unflushed)

    @property
    def not_kept(self) -> str | None:
        reason = "the input or the place of {} has changed, or that of an item in the same batch"
        return reason.format(plural(self._repeated, "item")) if self._repeated else None

    def cut_last_rows(self) -> None:
        """Once it is closed, put into the ledger what callbacks have added since."""
        with self._writing:
            if self._is_sealed:
                self._append([*self._successes.rest(), *self._others.rest()])

    def standing_rows(self, losses: Losses) -> RowIndex:
        """Return the rows that stand, as far as is known."""
        self.cut_last_rows()
        with self._writing:
            index, indexes, stored = self.ledger.index, self.totals.extent.indexes, self._stored
            if stored and index.first_without_row() < indexes.stop:
                index, presumed = index.copy(), stored.presumed()
                while some := list(islice(presumed, MOST_ROWS)):
                    rows = [
                        row for row in some if (at := stored.indexes[row]) in indexes and not self.ledger.index.has(at)
                    ]
                    index.set([stored.indexes[row] for row in rows], [stored.states[row] for row in rows], rows)
            number, own_from = self._try_number, self._own_rows_from
            hidden: Sequence[int] = self._unflushed if losses.cover(number, owes_flush=True) else ()
            if losses.cover(number, owes_flush=False):
                found = (index.select(state, indexes.start, indexes.stop, len(indexes)) for state in (SUCCESS, SKIPPED))
                hidden = [
                    each_index
                    for each in found
                    for each_index, row in zip(*each, strict=True)
                    if row >= own_from or losses.cover(stored.tries[row], owes_flush=False)
                ]
            if hidden:
                (index := index.copy()).set(hidden, repeat(0), repeat(0))
            return index

    def _hurry(self) -> None:
        self.pressure.apply()
        self._has_work.set()

    def _run(self) -> None:
        while not self.closed.is_set():
            self._has_work.wait(_SECONDS_BETWEEN_BLOCKS)
            self._has_work.clear()
            self._record()
            if self.is_behind():
                self.pressure.apply()
            elif self._waiting_bytes <= _MOST_WAITING_BYTES:
                self.pressure.release()
        self._record(is_last=True)

    def _record(self, *, is_last: bool = False) -> None:
        with self._writing:
            self._waiting_bytes = 0
            while self._resolved:
                self._record_kept(*self._resolved.popleft())
            outcomes = [self._outcomes.popleft() for _ in range(len(self._outcomes))]
            progress = self._flow.take_progress() if self._flow else []
            if (outcomes or progress) and self._doubt and self._doubt.applies():
                outcomes, progress = [], []
            for each in progress:
                self._progress.setdefault(each.item.index, []).append(each)
            for outcome in outcomes if self._progress else ():
                self._progress.pop(outcome.slice.index, None)
            if outcomes:
                rows, failures, followups = self._rows.rows_of(outcomes)
                self._enter(rows)
                self._unflushed.extend(compress(rows.indexes, [(each or 0) & OWES_FLUSH for each in rows.flags]))
                if self._listing:
                    self._listing.note_recorded(rows.indexes)
                self._reporter.record(rows, failures)
                self.totals.add(rows.states, failures, rows)
                self.followups.add(followups)
            self._is_sealed = is_last

    def _record_kept(self, kept: Block, owed: list[Followup], not_kept: list[int | None]) -> None:
        stored, rows = self._stored, [row for row in kept.stored_rows if row is not None]
        repeated = stored.settle(not_kept)
        self._repeated += len(repeated)
        states = [stored.states[row] for row in rows]
        self.ledger.index.set(kept.indexes, states, rows)
        if renamed := stored.renamed(rows, kept.keys):
            self._rename(kept.take(renamed))
        if self._listing:
            self._listing.note_recorded(kept.indexes)
        failed = [at for at, state in enumerate(states) if state == FAILED]
        failures = _failures_in(
            self.ledger.gather([rows[at] for at in failed], ["records"]), [kept.indexes[at] for at in failed]
        )
        announced = stored.count_from(EARLIER_RUN, rows)
        unchanged = announced + stored.count_from(UNANNOUNCED, rows)
        self._reporter.record_kept(kept.indexes, states, failures, [*repeated, *stored.settle(rows)], unchanged)
        self.totals.assets.announced += announced
        self.totals.add(states, failures, OutcomeBlock([]))
        for _, block in self.ledger.in_blocks(
            [row for row in rows if stored.flags[row] & HAS_EXTRAS], ("records", "pushes")
        ):
            self.totals.add([], [], block)
            if self._lanes:
                self._lanes.count_kept(block)
        self.followups.add(owed)

    def _rename(self, items: Block) -> None:
        """They have the same input in the same place, under another name."""
        start = 0
        for rows, block in self.ledger.in_blocks(
            [row or 0 for row in items.stored_rows], ("records", "values", "inputs", "pushes")
        ):
            some = items.cut(start, start := start + len(rows))
            block = replace(block.moved_to(some.indexes), keys=some.keys)
            if not self._labels.needs_context:
                block.labels = list(map(self._labels.of, some.arguments, some.filled(some.labels), repeat(None)))
            self._enter(block)

    def _enter(self, rows: OutcomeBlock) -> None:
        if rows.states.count(SUCCESS) < len(rows):
            self._append(self._others.add(rows.take([at for at, state in enumerate(rows.states) if state != SUCCESS])))
            rows = rows.take(rows.positions_in(SUCCESS))
        self._append(self._successes.add(rows))

    def _append_at_once(self, rows: OutcomeBlock) -> None:
        if rows:
            cutter = Cutter()
            self._append([*cutter.add(rows), *cutter.rest()])

    def _append(self, blocks: Iterable[OutcomeBlock]) -> None:
        for block in blocks:
            columns: Iterable[Sequence[int]] = block.indexes, block.states, self.ledger.append(block)
            if max(block.states) > FAILED:
                is_outcome = [state <= FAILED for state in block.states]
                columns = [list(compress(column, is_outcome)) for column in columns]
            self.ledger.index.set(*columns)

    # -- For the callbacks of items whose rows are stored

    def _row_of(self, index: int) -> OutcomeBlock:
        return self.ledger.gather([self.ledger.index.row_of(index)]).moved_to([index])

    def _settle_callback(self, row: OutcomeBlock, *, has_pushed: bool) -> None:
        """Note that it has run: with the whole row if it has changed that, and else with a short one."""
        with self._writing:
            if has_pushed:
                (row := row.without_flags(OWES_CALLBACK)).flag(0, HAS_PUSHES * bool(row.pushes[0]))
                self.totals.add_keys(row)
                self._enter(row)
            else:
                self._enter(OutcomeBlock(row.indexes, [CALLED_BACK], [fingerprint.NONE], keys=row.keys))


def _failures_in(records: OutcomeBlock, indexes: list[int]) -> list[FailedItem]:
    columns = (
        records.filled(each) for each in (records.labels, records.faults, records.microseconds, records.attempts)
    )
    return [
        FailedItem(
            index,
            label_of_failure(label, fault),
            fault or Fault("Failed", ""),
            (microseconds or 0) / 1e6,
            attempts or 1,
            None,
        )
        for index, label, fault, microseconds, attempts in zip(indexes, *columns, strict=True)
    ]
