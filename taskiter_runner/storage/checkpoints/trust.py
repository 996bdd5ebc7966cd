"""
Whether a try may keep what earlier tries have stored, and if not, why. Plain logic. The rules:

- Outcomes count only for the same partial arguments, params and revision.
- After a plain clear they count only if some item was left, and no upstream task has run again since they were stored.
  A retry and a rerun don't ask that. What an earlier release stored can't tell, so there any upstream is one too many.
- A source may no longer give its finished items. So if a retry or a rerun can't keep those, it must still know of them.
  So must a try that can't tell whether its clear was a plain one or a rerun's. It keeps only what both would.
- The same goes for a retry that may be a clear: the last try was cut off, and the Dag run has had a clear since.
"""

from __future__ import annotations

from typing import NamedTuple

from taskiter_runner.storage.basis import Basis
from taskiter_runner.storage.checkpoints.header import Header
from taskiter_runner.storage.results.format import Account

REVISION = "the revision"
_NAMED = 3
_HAD_FINISHED = "every item had finished before this task was cleared"


class Try(NamedTuple):
    number: int
    round: str
    """It changes with a clear, and not with a retry."""
    is_retry: bool
    inputs: str | None
    """A digest of what all items share. None if some of that has no fingerprint."""
    code: str
    basis: Basis = Basis(upstreams={})
    """That of a checkpoint which this try begins."""
    has_source: bool = False
    is_wiped_on_success: bool = False
    """Whether Airflow removes all task state at a success, and with it the proof that every item had finished."""
    clear_number: int = 0
    """That of the Dag run, which a clear of any of its tasks raises."""
    may_hide_clear: bool = False
    """Whether Airflow keeps the round if a running task is cleared, and its worker then fails or is lost."""
    splits_pushes: bool = False
    """Whether it has batches, and what an item has pushed may be a whole call's and not from ``multiple_outputs``."""


class Objection(NamedTuple):
    reason: str
    remembers_items: bool = False
    """Whether the stored items are still owed a run, should the source not give them again."""


def is_cleared(stored: Header, this: Try) -> bool:
    """Say whether the task has been cleared since."""
    return this.basis.since > 1 if stored.round is None else stored.round != this.round


def objection(stored: Header | Account, this: Try, *, is_rerun: bool) -> Objection | None:
    basis, is_plain_clear = stored.basis, False
    if isinstance(stored, Header) and not is_rerun:
        if stored.finished not in (None, this.round):
            return Objection(_HAD_FINISHED)
        if (is_plain_clear := is_cleared(stored, this)) and (reason := _after_a_clear(stored, this)):
            return Objection(reason)
    if basis and basis.key and basis.key != this.basis.key and this.has_source:
        return Objection("ItemPolicy.key has changed")
    if stored.inputs == this.inputs:
        may_be_cleared = isinstance(stored, Header) and not is_rerun and _may_be_cleared(stored, this)
        reason = _change_before(stored, this) if may_be_cleared else None
        return Objection(reason, remembers_items=True) if reason else None
    changed = differing(basis.shared, this.basis.shared) if basis else []
    remembers = this.has_source and not is_plain_clear and REVISION not in changed
    if this.inputs is None:
        return Objection("a partial argument or a param has no fingerprint", remembers)
    return Objection(f"{listed(changed) or 'a partial argument, a param or the revision'} changed", remembers)


def objection_to_either(stored: Header | Account, this: Try) -> Objection | None:
    """For a task over a source, after a clear that may have been a plain one or a rerun's."""
    if of_rerun := objection(stored, this, is_rerun=True):
        return of_rerun
    of_clear = objection(stored, this, is_rerun=False) if isinstance(stored, Header) else Objection(_HAD_FINISHED)
    return of_clear and Objection(of_clear.reason, remembers_items=True)


def _last_try_has_ended(stored: Header, this: Try) -> bool:
    return stored.has_ended and stored.try_number == this.number - 1


def _may_be_cleared(stored: Header, this: Try) -> bool:
    """A try that has been cleared can write no more, so it can't have ended."""
    return this.may_hide_clear and stored.clear_number != this.clear_number and not _last_try_has_ended(stored, this)


def _after_a_clear(stored: Header, this: Try) -> str | None:
    if this.is_wiped_on_success and not _last_try_has_ended(stored, this):
        return "with [state_store] clear_on_success, nothing shows that the last try left items unfinished"
    return _change_before(stored, this)


def _change_before(stored: Header | Account, this: Try) -> str | None:
    then, now = stored.basis and stored.basis.upstreams, this.basis.upstreams
    if now is None or (then is None and now):
        return "the checkpoint can't tell whether an upstream task has run again"
    return f"{listed(changed)} since the outcomes were stored" if (changed := differing(then or {}, now)) else None


def differing(then: dict[str, str], now: dict[str, str]) -> list[str]:
    return [name for name in {**now, **then} if then.get(name) != now.get(name)]


def listed(names: list[str]) -> str:
    return " and ".join(names[:_NAMED] + ([f"{len(names) - _NAMED:,} more"] if len(names) > _NAMED else []))
