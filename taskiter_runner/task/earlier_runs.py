"""Reading what other Dag runs of an incremental task have left, into the try's ledger and its stored outcomes."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import cache

from taskiter_runner.core.errors import with_causes
from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.items.parent import Parent
from taskiter_runner.report.text import plural
from taskiter_runner.sdk import other_runs
from taskiter_runner.sdk.masking import describe
from taskiter_runner.storage.claims import Claim, Claims, hash_of_run, packed
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.results.fetching import accounts_of, fetch_for
from taskiter_runner.storage.results.format import Account, Conditions, Handle, Link, ResultUnavailable
from taskiter_runner.storage.results.keyed import whole_blocks
from taskiter_runner.storage.results.removals import removals_of
from taskiter_runner.storage.resuming import loading
from taskiter_runner.storage.resuming.stored import StoredOutcomes
from taskiter_runner.storage.runs.history import Earlier, History
from taskiter_runner.storage.runs.outcomes import (
    Changes,
    Inheritance,
    changes_since,
    keys_only,
    rows_of_keys,
    touched_in,
)
from taskiter_runner.storage.xcom_access import XComOwner
from taskiter_runner.task.readers import Readers
from taskiter_runner.task.spread.across import SHARES_SUFFIX

_RUNNING, _ENDED = ("running", "restarting"), {"success", "failed"}


class EarlierRuns:
    """For one thread. Making it writes this try's claim, and finds the others."""

    def __init__(self, parent: Parent, claims: Claims) -> None:
        self.run_id: str | None = None
        """The latest run whose outcomes count."""
        self.not_kept: str | None = None
        """Why some or all of them don't."""
        self.unknown: str | None = None
        """Why it can't be known what has been removed."""
        self._parent = parent
        claims.write()
        self.others = claims.others()
        # Only now, so that a try which is no longer running has done all that its claim says, and no more.
        self._states = other_runs.task_states(
            parent.ti.dag_id, {parent.name, *(each.task_id for each in self.others)} - {""}
        )
        self.history = History(claims.own, self.others, self._is_running)
        self._accounts_in = cache(lambda run_id, task_id: accounts_of(self._holder(run_id, task_id)))
        self._readers_in = cache(lambda run_id: Readers(parent.node.dag.get_task(parent.name), run_id))

    @property
    def ended_runs(self) -> bytes:
        return packed(map(hash_of_run, self._ended()))

    def load(
        self,
        ledger: Ledger,
        stored: StoredOutcomes,
        key: str,
        now: tuple[Conditions, dict[str, str]] | None,
        among: Collection[str] | None = None,
    ) -> None:
        """
        :param key: As in the conditions.
        :param now: Those, with this try's shared digests. Without them only keys are wanted.
        """
        unclaimed = list(filter(self._has_run_items, self.history.unknown_runs(self._ended()))) if now else []
        judged = [(each, self._account_of(each)) for each in self.history.earlier(unclaimed, among)]
        changes = {
            each.claim.name: changes_since(account, *now)
            if now and not each.objection
            else Changes(each.objection, True)
            for each, account in judged
            if account
        }
        # The rows that only give keys come first, and so take the place of none that counts.
        judged.sort(key=lambda pair: pair[1] is not None and not changes[pair[0].claim.name].is_total)
        if not judged:
            self.not_kept = "no earlier run of this task as an incremental one is known"
        for claim in self.history.unaccounted(among):
            if keys := claim.added_keys() if claim.key == key else None:
                loading.inherit(rows_of_keys(keys, claim.run_id), ledger, stored)
        for each, account in judged:
            if account and account.conditions and account.conditions.key != key:
                self.unknown, self.not_kept = "its ItemPolicy.key has changed", "ItemPolicy.key has changed"
                continue
            try:
                for block in filter(None, self._blocks_of(each, account, changes.get(each.claim.name))):
                    self._parent.stop.check()
                    if errors := loading.inherit(block, ledger, stored):
                        self.not_kept = (
                            f"some results of the run {each.claim.run_id} can't be read: {describe(errors[0])}"
                        )
            except ResultUnavailable as error:
                self._note_loss(each, error)

    def _blocks_of(self, earlier: Earlier, account: Account | None, changes: Changes | None) -> Iterator[OutcomeBlock]:
        run_id = earlier.claim.run_id
        is_announced = self._states.get(run_id, {}).get(self._parent.name) == "success"
        readers = self._readers_in(run_id)
        if earlier.claim.state == "whole":
            removals = removals_of(self._holder(run_id, self._parent.name)) if run_id else None
            if removals is None or removals.try_number != earlier.claim.try_number:
                raise ResultUnavailable("it is gone")
            yield from map(keys_only, _rows_of(removals.absent, {}))
            if removals.removed.items:
                is_done = is_announced and not (earlier.objection or earlier.is_overlapped) and readers.have_had_removed
                # The readers were not given the keys that another try had.
                for block in () if is_done and not earlier.touched else map(keys_only, _rows_of(removals.removed, {})):
                    yield block.take(touched_in(block, earlier.touched)) if is_done else block
        if account is None or changes is None:
            if earlier.is_needed and not earlier.claim.shares:
                raise ResultUnavailable("it is gone")
            return
        self.run_id = self.run_id if changes.is_total else run_id
        if changes.reason and (earlier.is_needed or not self.not_kept):
            self.not_kept = earlier.objection or f"{changes.reason} since the run {run_id}"
        is_consumed = is_announced and readers.have_had_fresh
        rows = Inheritance(account, changes, earlier.touched, is_announced=is_announced, is_consumed=is_consumed)
        yield from map(rows.of, _rows_of(account.result, {} if changes.is_total else account.pushed))
        if rows.outdated_by_context and not self.not_kept:
            self.not_kept = (
                f"{plural(rows.outdated_by_context, 'item')} of the run {run_id} took from the context what is now "
                "different, such as ds or run_id. A function with **kwargs takes all of it"
            )

    def _account_of(self, earlier: Earlier) -> Account | None:
        claim = earlier.claim
        try:
            accounts = self._accounts_in(claim.run_id, claim.task_id) if claim.run_id and not claim.shares else []
        except ResultUnavailable as error:
            _raise_unless_lost(error)
            return None
        return next((each for each in accounts if each.ti_id == claim.ti_id), None)

    def _note_loss(self, earlier: Earlier, error: ResultUnavailable) -> None:
        _raise_unless_lost(error)
        self.not_kept = f"what the run {earlier.claim.run_id or 'before'} stored is gone or damaged"
        self.unknown = self.not_kept if earlier.is_needed else self.unknown

    def _has_run_items(self, run_id: str) -> bool:
        """For a run in which the task has ended with no claim. It may have failed before it could write one."""
        name, states = self._parent.name, self._states[run_id]
        if states.get(name) != "failed":
            return True
        try:
            return any(self._accounts_in(run_id, task_id) for task_id in (name, name + SHARES_SUFFIX))
        except ResultUnavailable:
            return True

    def _ended(self) -> list[str]:
        return [run_id for run_id, states in self._states.items() if not _ENDED.isdisjoint(states.values())]

    def _is_running(self, claim: Claim) -> bool:
        name = claim.task_id if claim.map_index < 0 else f"{claim.task_id}_{claim.map_index}"
        return self._states.get(claim.run_id, {}).get(name) in _RUNNING

    def _holder(self, run_id: str, task_id: str) -> XComOwner:
        return XComOwner(self._parent.ti.dag_id, run_id, task_id)


def _rows_of(result: Handle, pushed: dict[str, list[Link]]) -> Iterator[OutcomeBlock]:
    return whole_blocks(result, pushed, fetch_for(result))


def _raise_unless_lost(error: ResultUnavailable) -> None:
    """If a request has failed, a retry costs less than running every item would."""
    if not all(
        isinstance(each, ResultUnavailable | LookupError | TypeError | ValueError) for each in with_causes(error)
    ):
        raise RuntimeError(f"the outcomes of an earlier run can't be read just now: {describe(error)}") from error
