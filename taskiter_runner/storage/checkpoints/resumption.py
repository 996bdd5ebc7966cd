"""
The start of a try: taking up the checkpoint of earlier tries, or the copy of a finished task that comes with a rerun.

- `trust` says whether those rows count at all.
- A rerun's choice is stored as rows and in the header before any item runs. From then on it is a checkpoint like any.
- Only those rows hide the chosen items' old outcomes. So the header counts them, and if one is lost, every item runs.
  And a chunk that could not be read by then is skipped for good, as no row hides what it holds.
- What can't be read or trusted runs again. Only over a source, which may not give it again, does a failed read raise.
"""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from taskiter_runner.sdk.masking import describe
from taskiter_runner.storage.basis import Basis
from taskiter_runner.storage.checkpoints import header as headers
from taskiter_runner.storage.checkpoints import trust
from taskiter_runner.storage.checkpoints.checkpoint import Checkpoint
from taskiter_runner.storage.checkpoints.header import VERSION, Header
from taskiter_runner.storage.checkpoints.rerun import Rerun
from taskiter_runner.storage.checkpoints.stream import Storage, StreamReader
from taskiter_runner.storage.checkpoints.trust import Try
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.reruns import Request, chosen_by
from taskiter_runner.storage.resuming import loading
from taskiter_runner.storage.resuming.stored import Losses, StoredOutcomes
from taskiter_runner.storage.segments import Segment

log = logging.getLogger("taskiter")

_INHERITED = ("code", "reruns", "withdrawals", "copies", "unflushed", "voided", "listed")


class Resumption:
    """For one thread, which calls `run` once. That fills the ledger and the table of stored outcomes."""

    checkpoint: Checkpoint

    def __init__(
        self, storage: Storage, ledger: Ledger, stored: StoredOutcomes, this: Try, check_stop: Callable[[], None]
    ) -> None:
        self.not_kept: str | None = None
        """Why stored outcomes run again, if some do."""
        self._storage = storage
        self._ledger = ledger
        self._stored = stored
        self._try = this
        self._check_stop = check_stop
        self._readers: list[StreamReader] = []

    def run(self, rerun: Rerun | None = None, inherit: Callable[[], None] | None = None) -> Checkpoint:
        """:param inherit: Adds the rows of earlier runs."""
        this, found = self._try, self._read_header(is_rerun=bool(rerun))
        self._check_stop()  # A read that the stop broke off may be why the inputs seem to differ.
        is_begun = rerun is not None and found and not rerun.latest.keys().isdisjoint(found.reruns)
        may_be_rerun = rerun is not None and rerun.is_unproven and this.has_source and not is_begun
        account = rerun.account if rerun is not None and (rerun or may_be_rerun) and not is_begun else None
        source = account if account and account.is_finished else found
        judge = trust.objection_to_either if may_be_rerun else partial(trust.objection, is_rerun=bool(rerun))
        if objection := judge(source, this) if source else None:
            self.not_kept = objection.reason
            source = source if objection.remembers_items else None
        if found and source is not found:
            headers.discard(self._storage, found)
        self._stored.losses = source.losses if isinstance(source, Header) else Losses()
        if inherit:
            inherit()
        if isinstance(source, Header):
            self._load(source, is_rerun=bool(rerun))
        else:
            self._open(copies=found.copies if found else ())
            if source and rerun is not None:
                self._load_copy(rerun)
        if source and may_be_rerun:
            self.checkpoint.change(may_be_rerun=True)
        if source and objection:
            self._withdraw_all(objection.reason)
        elif this.splits_pushes and self._stored.has_pushes_of_unknown_calls():
            self._withdraw_all("the checkpoint does not say which items shared the calls that pushed XComs")
        self._begin(rerun)
        return self.checkpoint

    def _begin(self, rerun: Rerun | None) -> None:
        this, checkpoint = self._try, self.checkpoint
        checkpoint.change(unflushed=(*checkpoint.header.unflushed, this.number), is_listing=this.has_source)
        if rerun:
            self._take_over(rerun)
        if checkpoint.header.holds and checkpoint.header.holds[0] != this.round:
            checkpoint.change(holds=None)
        self._stored.holds_failures_up_to = checkpoint.header.holds[1] if checkpoint.header.holds else 0
        if this.has_source and self._stored:  # Should this try be cut off, the next must know that it had begun.
            checkpoint.begin()
        if rerun is not None:
            self._run_overtaken(rerun)

    def _open(self, **changes: Any) -> None:
        this = self._try
        header = Header(VERSION, this.inputs or secrets.token_hex(16), this.code, try_number=this.number)
        header = replace(header, round=this.round, basis=this.basis, clear_number=this.clear_number)
        self.checkpoint = Checkpoint(self._storage, self._ledger, replace(header, **changes))

    def _read_header(self, *, is_rerun: bool) -> Header | None:
        try:
            found = headers.read_header(self._storage, self._try.number)
        except Exception as error:
            self._refuse_to_go_without(error)
            log.warning("The checkpoint can't be read, so every item runs: %s", describe(error))
            self.not_kept = "the checkpoint can't be read"
            return None
        if found is None and self._try.is_retry and not is_rerun:
            log.warning("No checkpoint of the last try was found, so every item runs")
        return found

    def _refuse_to_go_without(self, error: Exception) -> None:
        if self._try.has_source and self._try.number > 1 and not isinstance(error, LookupError | ValueError):
            raise RuntimeError(
                f"the checkpoint can't be read, and the source may not give its items again: {describe(error)}"
            ) from error

    def _load(self, earlier: Header, *, is_rerun: bool) -> None:
        self._readers = [StreamReader(self._storage, each, self._refuse_to_go_without) for each in earlier.streams]
        problems: list[Exception] = []
        for reader in self._readers:
            for segment in reader.segments(self._check_stop):
                problems += loading.restore(segment, self._ledger, self._stored)[:1]
            problems += reader.lost.values()
        this, basis = self._try, earlier.basis or Basis(began=self._try.basis.began)
        is_plain_clear = trust.is_cleared(earlier, this) and not is_rerun
        has_gap = earlier.has_gap or earlier.is_listing or bool(problems)
        self._open(
            **{name: getattr(earlier, name) for name in _INHERITED},
            streams=tuple(reader.closed for reader in self._readers if reader.closed.chunks),
            holds=(this.round, this.number - 1) if earlier.finished == this.round else earlier.holds,
            has_gap=has_gap and this.has_source and not is_plain_clear,
            may_be_rerun=earlier.may_be_rerun and not is_plain_clear,
            basis=replace(
                this.basis,
                upstreams=basis.upstreams,
                began=basis.began,
                since=this.number if is_plain_clear else basis.since,
                renewed=basis.renewed,
            ),
        )
        if self._stored.withdrawals < earlier.withdrawals:
            log.warning("The checkpoint no longer says which items a rerun chose, so every item runs")
            self._withdraw_all("the checkpoint no longer says which items a rerun chose")
        self._warn(problems, earlier.code)

    def _load_copy(self, rerun: Rerun) -> None:
        problems: list[Exception] = []
        try:
            for block in rerun.copied_blocks():
                self._check_stop()
                problems += loading.restore(Segment.of(block), self._ledger, self._stored)[:1]
        except Exception as error:
            if self._try.has_source:
                raise
            problems.append(error)
        this, account = self._try, rerun.account
        self._warn(problems, account.code)
        basis = replace(this.basis, upstreams=account.basis and account.basis.upstreams, since=account.since)
        self.checkpoint.change(code=account.code, holds=(this.round, account.try_number), basis=basis)
        self.checkpoint.change(listed=account.stop if this.has_source else 0)

    def _withdraw(self, rows: Sequence[int], steps: Collection[str] | None = None) -> None:
        readers = [reader for reader in self._readers if reader.closed.chunks]
        streams = (replace(each.closed, skipped=(*each.closed.skipped, *each.lost)) for each in readers)
        self.checkpoint.change(streams=tuple(streams))
        loading.withdraw(rows, self._try.number, self._ledger, self._stored, steps)

    def _withdraw_all(self, reason: str) -> None:
        this = self._try
        self._withdraw(self._stored.standing())
        self.checkpoint.change(withdrawals=self._stored.withdrawals, code=this.code)
        self._change_basis(upstreams=this.basis.upstreams, began=this.number, renewed=this.number)
        self.not_kept = reason

    def _take_over(self, rerun: Rerun) -> None:
        header, asked_in = self.checkpoint.header, rerun.account.try_number
        new = [request for key, request in rerun.requests.items() if key not in header.reruns]
        held, whole = header.holds[1] if header.holds else 0, [each for each in new if each.step is None]
        all_failed = any(request.failed for request in whole)
        # One that the try before did not reach was unfinished to whoever chose the items.
        rows = self._stored.chosen(
            *chosen_by(whole), lambda number: all_failed or (number > held and number != asked_in)
        )
        from_steps = self._chosen_from_steps(new, set(rows))
        if new:
            self._change_basis(began=self._try.number)  # A chosen item may have state, and no row to take back.
        if new or rows:
            self._withdraw(rows)
        for steps, some in from_steps.items():
            self._withdraw(sorted(some), steps)
        holds, withdrawals = (self._try.round, asked_in), self._stored.withdrawals
        self.checkpoint.begin(holds=holds, reruns=tuple(rerun.requests), withdrawals=withdrawals)
        self.checkpoint.note_rerun()

    def _chosen_from_steps(self, requests: list[Request], run_whole: set[int]) -> dict[tuple[str, ...], list[int]]:
        """Return the rows of the items that run only in part, by the steps that they start from."""
        steps_of: dict[int, set[str]] = {}
        for request in requests:
            if request.step is not None:
                for row in self._stored.chosen(*chosen_by([request]), partial(_says, request.failed)):
                    steps_of.setdefault(row, set()).add(request.step)
        rows: dict[tuple[str, ...], list[int]] = {}
        for row in steps_of.keys() - run_whole:
            rows.setdefault(tuple(sorted(steps_of[row])), []).append(row)
        return rows

    def _run_overtaken(self, rerun: Rerun) -> None:
        """Such a request keeps nothing. But a plain clear resumes a task that failed, and would not run its items."""
        if requests := rerun.overtaken(self.checkpoint.header.reruns):
            failed_up_to = max((each.account.try_number for each in requests if each.failed), default=-1)
            self._withdraw(self._stored.chosen(*chosen_by(requests), lambda number: number <= failed_up_to))
            self._change_basis(began=self._try.number)  # They must not find what they have left in the state store.
            reruns = tuple(rerun.latest) if rerun.is_unproven else self.checkpoint.header.reruns
            self.checkpoint.begin(reruns=reruns, withdrawals=self._stored.withdrawals)

    def _change_basis(self, **changes: Any) -> None:
        self.checkpoint.change(basis=replace(self.checkpoint.header.basis or self._try.basis, **changes))

    def _warn(self, problems: list[Exception], code: str) -> None:
        if problems:
            log.warning("Part of the checkpoint can't be restored, so its items run again: %s", describe(problems[0]))
            self.not_kept = self.not_kept or "part of the checkpoint can't be restored"
        elif self._stored.has_unflushed:
            self.not_kept = self.not_kept or (
                "a resource's teardown failed or was skipped, or its set-up emptied a file, and their work may be lost"
            )
        if code != self._try.code and self._stored:
            log.warning(
                "The task's code has changed since the checkpoint was written, and its results are still kept. "
                "To run every item again, set a new ItemPolicy(revision=...)"
            )


def _says(answer: bool, try_number: int) -> bool:
    return answer
