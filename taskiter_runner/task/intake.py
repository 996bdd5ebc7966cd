"""What a block goes through between the input and its calls: keys, fingerprints, and the decision what is kept."""

from __future__ import annotations

import threading
from collections import defaultdict

from airflow.sdk.exceptions import AirflowFailException, AirflowNotFoundException, AirflowRuntimeError

from taskiter_runner.core import fingerprint
from taskiter_runner.core.block import MOST_IN_A_BLOCK, Block
from taskiter_runner.core.extent import Extent
from taskiter_runner.core.flight import KeptSteps
from taskiter_runner.core.graph import Graph
from taskiter_runner.core.outcome_block import FAILED, STATES
from taskiter_runner.engine.admission import Admission
from taskiter_runner.inputs.blocks import BlockReader, CutShort
from taskiter_runner.inputs.items import Items
from taskiter_runner.items.keys import DuplicateKey, Keys
from taskiter_runner.items.rehearsal import Rehearsal
from taskiter_runner.sdk.masking import describe
from taskiter_runner.storage.results.format import ResultUnavailable
from taskiter_runner.storage.resuming.resolve import Resolution, Resolver, kept_steps
from taskiter_runner.storage.resuming.stored import StoredOutcomes
from taskiter_runner.task.followups import Followup
from taskiter_runner.task.listing import Listing, NoLongerGiven
from taskiter_runner.task.recorder import Recorder
from taskiter_runner.task.saver import Saver
from taskiter_runner.task.steps import Steps

_OF_A_LOOKUP = (AirflowRuntimeError, AirflowNotFoundException, OSError, ResultUnavailable)


class Intake:
    """
    The feed's thread calls `next_block`. Any may `halt`, and `drain`.

    :param listing: If the input is a source, and the task is not incremental.
    """

    def __init__(
        self,
        steps: Steps,
        items: Items,
        reader: BlockReader,
        extent: Extent,
        stored: StoredOutcomes,
        listing: Listing | None,
        recorder: Recorder,
        saver: Saver,
        admission: Admission,
        *,
        is_retry: bool,
    ) -> None:
        self.error: BaseException | None = None
        """Why the input was cut short."""
        self.doubt: Exception | None = None
        """Why an item that has a stored success can neither be kept nor run."""
        self.has_kept = False
        self.has_unnamed = False
        """In an incremental task: whether an item has failed before its key was known."""
        self._builder = builder = steps.builder
        self._steps, self._is_retry = steps, is_retry
        self._origin, self._reader, self._extent, self._listing = items.origin, reader, extent, listing
        self._stored, self._recorder, self._admission = stored, recorder, admission
        self._saver = saver
        self._is_batched = builder.parent.policy.batch_size is not None
        self._keys = Keys(
            builder.parent.shown_name, builder.parent.policy.key, builder.labels.shared, len(extent.indexes)
        )
        self._rehearsal = Rehearsal(steps.factories[0], stored.has_fingerprint)
        self._resolver = Resolver(stored, is_batched=self._is_batched, lookup_errors=_OF_A_LOOKUP)
        self._taking = threading.Lock()
        self._is_started = self._is_over = False

    def next_block(self, ahead: int, most: int) -> Block | None:
        if not self._is_started:
            self._is_started = True
            self._reader.start()
        self.has_kept = False
        if self._is_over:
            return None
        if self.error is None and not self._reader.is_spent:
            self._reader.wait(ahead)
            return self._expected(self._to_run(self._take(most)))
        if self.error is None and (block := self._next_of_remainder()) is not None:
            return self._expected(self._to_run(block))
        self._is_over = True
        if self.error is not None:
            return None
        self._extent.reach(self._extent.total, is_end=True)
        return self._expected(self._settle(self._resolver.rest()))

    def halt(self) -> None:
        self._reader.halt()

    def drain(self) -> None:
        """For a try that ends early: note what a source has given, and may not give again."""
        while self._listing and self.error is None and self._take(MOST_IN_A_BLOCK):
            pass

    def _expected(self, to_run: Block) -> Block:
        if to_run and self._listing and not self._listing.has_begun:
            if self._listing.has_unrecorded:  # Or after an early kill, nothing would show that the source drains.
                self._saver.save()
            self._listing.has_begun = True
        self._recorder.expect(to_run)
        return to_run

    def _take(self, most: int) -> Block:
        with self._taking:
            if not (block := self._reader.take(most)):
                return block
            try:
                self._keys.give_to(block, self._origin)
            except DuplicateKey as duplicate:
                self.error, block = duplicate, block.cut(0, duplicate.position)
                self._reader.halt()
            if block:
                self._builder.fingerprints.take(block)
                if self._builder.is_incremental:
                    self._check_keys(block)
                self._extent.reach(block.indexes[-1] + 1)
                if self._stored:
                    block.stored_rows = self._stored.rows_for(block)
                if self._listing:
                    self._listing.note(block)
            return block

    def _check_keys(self, block: Block) -> None:
        block.took = [0] * len(block)
        for key, error in zip(block.filled(block.keys), block.filled(block.errors), strict=True):
            if type(key) is not str and error is None:
                raise AirflowFailException(
                    f"{self._builder.parent.name} is incremental, and its input has not come with keys; "
                    "give it an ItemPolicy(key=...) of its own"
                )
            self.has_unnamed |= type(key) is not str

    def _next_of_remainder(self) -> Block | None:
        """Return the next items of earlier tries that the source no longer gives."""
        try:
            if self._listing is None and self._reader.cut_short:
                raise self._reader.cut_short
            block = self._listing.next_of_remainder(self._reader.cut_short) if self._listing else None
        except CutShort as cut:
            self.error = cut.__cause__
            return None
        if block is not None:
            self._extent.reach(block.indexes[-1] + 1)
        return block

    def _to_run(self, block: Block) -> Block:
        if (graph := self._steps.graph) is None:
            self._rehearsal.complete_fingerprints(block, self._resolver.candidates(block))
        elif self._steps.uses_index:
            places = zip(block.fingerprints, block.indexes, strict=True)
            block.fingerprints = [own and fingerprint.of_text(f"{own} at {index}") for own, index in places]
        if not block.stored_rows:
            return block
        to_run = self._settle(self._resolver.resolve(block))
        to_run.has_failed = self._stored.have_failed(to_run)
        if graph is not None:
            to_run.kept_steps = [self._kept_steps(graph, to_run, at) for at in range(len(to_run))]
        return to_run

    def _kept_steps(self, graph: Graph, block: Block, at: int) -> KeptSteps | None:
        if not (rows := self._stored.rows_with_steps(block.stored_rows[at])):
            return None
        stored = self._recorder.ledger.gather(rows, ("records", "values", "pushes"))
        return kept_steps(graph, stored, block.single(at), self._stored.losses, is_retry=self._is_retry)

    def _settle(self, resolution: Resolution) -> Block:
        kept, to_run, in_doubt = resolution
        if in_doubt and self.doubt is None:
            self.doubt = self._complaint(in_doubt)
        if self._admission.tolerated is not None:
            self._admission.count_passes(sum(self._stored.states[row] != FAILED for row in _rows(kept)))
        self._recorder.keep(kept, self._owed_callbacks(kept), to_run.stored_rows)
        self.has_kept = bool(kept)
        return to_run

    def _owed_callbacks(self, kept: Block) -> list[Followup]:
        """Make the tasks of the calls whose callbacks an earlier try did not reach."""
        stored, rows = self._stored, _rows(kept)
        if not (owing := [at for at, row in enumerate(rows) if stored.owes_callback(row)]):
            return []
        calls = defaultdict(list)
        for at, row in enumerate(rows if self._is_batched else ()):
            calls[stored.call_of(row) or row].append(at)
        followups = []
        for at in owing:
            members = calls[stored.call_of(rows[at]) or rows[at]]
            without_input = [each for each in members if kept.errors and kept.errors[each]]
            given = kept.take(without_input[:1] or members).as_batch() if self._is_batched else kept.single(at)
            task, state = self._rehearsal.prepared(given), STATES[stored.states[rows[at]]]
            if task.end(state):
                followups.append(Followup(task, kept.indexes[at], state))
        return followups

    def _complaint(self, in_doubt: Block) -> Exception:
        given, labels = in_doubt.single(0), self._builder.labels
        name = labels.name(given.index, labels.of(given.arguments, given.label, None))
        if in_doubt.is_restored and in_doubt.is_restored[0]:
            return NoLongerGiven(
                f"{name} had finished, and has to run again with the rest of its batch, or as a resource "
                "may have lost its work. But the source no longer gives it, and its record does not hold its whole "
                "input. Have the source give it again, or set a new ItemPolicy(revision=...) to go on without the "
                'items of earlier tries. ItemPolicy(keep_inputs="all") stores the inputs for such a case'
            )
        cause = given.error or in_doubt.render_errors[0]
        assert cause is not None
        error = RuntimeError(
            f"{name} has finished before, and now its input can't be had to compare: "
            f"{describe(cause)}. Its outcome stays for the next try; to drop it, set a new ItemPolicy(revision=...)"
        )
        error.__cause__ = cause
        return error


def _rows(kept: Block) -> list[int]:
    return kept.stored_rows  # type: ignore[return-value]
