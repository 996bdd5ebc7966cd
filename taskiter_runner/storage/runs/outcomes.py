"""An earlier run's rows as this run takes them in. Plain logic."""

from __future__ import annotations

from collections.abc import Collection
from itertools import compress
from typing import NamedTuple

from msgspec.structs import replace

from taskiter_runner.core import fingerprint
from taskiter_runner.core.outcome import StepRow
from taskiter_runner.core.outcome_block import (
    FAILED,
    HAD_FAILED,
    HAS_PUSHES,
    OWES_CALLBACK,
    OWES_EVENTS,
    SKIPPED,
    STILL_FRESH,
    SUCCESS,
    TOOK_INDEX,
    UNFINISHED,
    WITHDRAWN,
    OutcomeBlock,
)
from taskiter_runner.storage.checkpoints.trust import differing, listed
from taskiter_runner.storage.claims import hash_of_key
from taskiter_runner.storage.results.format import Account, Conditions

_LASTING = ~(STILL_FRESH | OWES_EVENTS | OWES_CALLBACK)


class Changes(NamedTuple):
    """What differs between an earlier run and this one, apart from the items."""

    reason: str | None = None
    is_total: bool = False
    steps: Collection[str] = ()
    took: int = 0
    """The flags for the parts of the context."""
    has_lost_a_step: bool = False
    """Which may have cleaned up after the others."""


def changes_since(account: Account, now: Conditions, shared: dict[str, str]) -> Changes:
    """:param shared: As in this try's basis."""
    if (then := account.conditions) is None:
        return Changes("the task was not incremental", is_total=True)
    took = sum(int(flag) for flag, value in now.context.items() if then.context.get(flag) != value)
    steps = {name for name in {*then.steps, *now.steps} if not now.steps.get(name) == then.steps.get(name) is not None}
    is_total = not now.whole == then.whole is not None
    if now.key != then.key:
        return Changes("ItemPolicy.key has changed", is_total=True)
    if now.whole is None or None in now.steps.values():
        return Changes("a partial argument or a param has no fingerprint", is_total, steps, took)
    names = listed(differing(account.basis.shared, shared) if account.basis else [])
    reason = f"{names or 'the task'} changed" if is_total or steps else None
    return Changes(reason, is_total, steps, took, not then.steps.keys() <= now.steps.keys())


class Inheritance:
    """
    Turns the rows of one earlier account into this try's. For one thread.

    :param touched: The hashes of the keys whose outcomes don't count.
    :param is_announced: Whether the task has succeeded in that run, and so has emitted its asset events.
    :param is_consumed: Whether its fresh records have reached their readers too.
    """

    def __init__(
        self, account: Account, changes: Changes, touched: Collection[int], *, is_announced: bool, is_consumed: bool
    ) -> None:
        self.outdated_by_context = 0
        self._account, self._changes, self._touched = account, changes, touched
        self._is_announced = is_announced
        self._pending = STILL_FRESH * (not is_consumed) + OWES_EVENTS * (not is_announced)
        # Only a stop leaves callbacks undone. Which of them have run is not in the account.
        self._distrusted = OWES_CALLBACK if account.state == "stopped" else 0

    def of(self, block: OutcomeBlock) -> OutcomeBlock:
        """A row whose outcome does not count becomes an unfinished one. It keeps those of its steps that do."""
        if not (block := keyed(block)) or self._changes.is_total:
            return keys_only(block)
        size, run_id, flags = len(block), self._account.result.run_id, block.filled(block.flags)
        states = block.states.copy() if block.states.count(SUCCESS) == size else [UNFINISHED] * size
        void = touched_in(block, self._touched)
        for at in compress(range(size), flags):
            self.outdated_by_context += bool(flags[at] & self._changes.took)
            void += [at] if flags[at] & (self._changes.took | self._distrusted) else []
        made = replace(block, states=states, faults=[], calls=block.calls if self._account.pushed else [])
        made.run_ids = [each or run_id for each in block.filled(block.run_ids)]
        if self._pending or block.flags:
            made.flags = [
                (own or 0) & _LASTING | self._pending & ((own or 0) if made_in else -1) or None
                for own, made_in in zip(flags, block.filled(block.run_ids), strict=True)
            ]
        for at in block.positions_in(FAILED):
            made.flag(at, HAD_FAILED)
        if self._is_announced:
            made.assets = []
        if block.steps:
            made.steps = [self._steps_of(made, at, block.states[at]) for at in range(size)]
        for at in void:
            states[at] = UNFINISHED
            if made.steps:
                made.steps[at] = None
        return made

    def _steps_of(self, made: OutcomeBlock, at: int, state: int) -> tuple[StepRow, ...] | None:
        """
        Steps are told apart by the try that they ran in, and here that is 0 for all of an earlier run's.

        One that has failed or skipped itself runs again as an item would, even if the item has gone on to succeed.
        """
        changes, steps = self._changes, made.steps[at] or ()
        if state == SKIPPED or changes.has_lost_a_step or (state == FAILED and self._account.error):
            made.states[at] = UNFINISHED  # After the task's own error, a resource may have lost their work.
            return None
        self.outdated_by_context += any(each.took & changes.took for each in steps)
        outdated = [
            each.name in changes.steps or each.took & changes.took or (each.attempts and each.state != SUCCESS)
            for each in steps
        ]
        if changes.steps or any(outdated):
            made.states[at] = UNFINISHED
        if any(each.took & TOOK_INDEX for each in steps):
            made.flag(at, TOOK_INDEX)
        return tuple(
            replace(
                each,
                state=WITHDRAWN if is_outdated else each.state,
                try_number=0,
                after=0,
                owes_flush=False,
                assets=None if self._is_announced else each.assets,
            )
            for each, is_outdated in zip(steps, outdated, strict=True)
        )


def touched_in(block: OutcomeBlock, touched: Collection[int]) -> list[int]:
    return [at for at, key in enumerate(block.keys if touched else ()) if hash_of_key(str(key)) in touched]


def keyed(block: OutcomeBlock) -> OutcomeBlock:
    if block.keys and set(map(type, block.keys)) == {str}:
        return block
    return block.take([at for at, key in enumerate(block.keys) if type(key) is str])


def keys_only(block: OutcomeBlock) -> OutcomeBlock:
    """They keep what a record of their removal would show."""
    block = keyed(block).without_flags(HAS_PUSHES | ~_LASTING)
    return replace(block, states=[UNFINISHED] * len(block), steps=[], faults=[], calls=[], assets=[], pushes=[])


def rows_of_keys(keys: list[str], run_id: str) -> OutcomeBlock:
    """For items of which nothing else is known."""
    size = len(keys)
    return OutcomeBlock(
        list(range(size)), [UNFINISHED] * size, [fingerprint.NONE] * size, keys=[*keys], run_ids=[run_id] * size
    )
