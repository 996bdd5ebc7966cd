"""
Which earlier tries an incremental task builds on, given the claims that there are. Plain logic. The rules:

- An outcome counts only if nothing can have happened to its key since: no other try has touched that key, unless it
  was over before the outcome's own try began. So a value that went from A to B and back runs each time.
- A whole try stands for all those that were over when it began. It no longer does once its task instance has been
  tried again, which deletes its XComs. So those are remembered until the next whole try has ended.
- The others that are over are read, the oldest first. They all give keys, for the sake of what has been removed.
- Outcomes come only from tries that have ended in good order, and not from one that ran beside the latest whole try.
- A try learns nothing from the XComs of its own run. That is what its checkpoint is for.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from hashlib import blake2b
from typing import NamedTuple

from taskiter_runner.storage.claims import Claim, absorbed_by, hash_of_run, unpacked


class Earlier(NamedTuple):
    """A try of another run, whose account is to be read."""

    claim: Claim
    is_needed: bool
    """Whether it stands for others, so that without it nobody knows what has been removed."""
    objection: str | None
    """Why none of its outcomes counts."""
    touched: Collection[int] = ()
    """The hashes of the keys whose outcomes don't."""
    is_overlapped: bool = False
    """Whether another try has run beside it."""


class History:
    """
    :param others: All claims but this try's.
    :param is_running: Says whether Airflow has the task instance of a claim as running.
    """

    def __init__(self, own: Claim, others: Sequence[Claim], is_running: Callable[[Claim], bool]) -> None:
        self._own, self._others = own, others
        self._replaced = _replaced(own, others)
        self._absorbed = absorbed_by(filter(self._is_whole, self._of_other_runs()))
        self.after = frozenset(
            each.name
            for each in others
            if each.state != "running" or each.name in self._replaced or not is_running(each)
        )
        """The names of those that are over."""

    @property
    def digest(self) -> str:
        """It changes whenever the task does anything in another run, and not when old claims are removed."""
        names = sorted(each.name for each in self._of_other_runs() if each.name not in self._absorbed)
        return blake2b(repr(names).encode(), digest_size=6).hexdigest()

    def earlier(self, unclaimed: Collection[str] = (), among: Collection[str] | None = None) -> list[Earlier]:
        """
        Return them in the order in which to read them, so that of two rows for one key the later counts.

        :param unclaimed: The Dag runs in which the task has run without a claim, as it was not incremental.
        :param among: The names of the only ones to consider.
        """
        wanted = self._wanted(among) - self._replaced
        claims = [each for each in self._of_other_runs() if each.name in wanted]
        claims.sort(key=lambda each: (len(each.after & wanted), each.began_at))
        wholes = [each for each in claims if self._is_whole(each)]
        needed = {name for each in wholes for name in (each.name, *each.shares)}
        found = [self._judged(each, wholes[-1] if wholes else None, unclaimed, each.name in needed) for each in claims]
        return sorted(found, key=lambda each: each.objection is None)

    def unaccounted(self, among: Collection[str] | None = None) -> list[Claim]:
        """Return those, of this run too, that may have run keys of which no account or checkpoint has a row."""
        wanted = self._wanted(among)
        return [each for each in self._others if each.name in wanted and not self._is_whole(each)]

    def is_superseded(self, claim: Claim) -> bool:
        """Say whether its task instance has been tried again, or a whole try of another run stands for it."""
        return claim.name in self._replaced or claim.name in self._absorbed

    def unknown_runs(self, ended: Collection[str]) -> list[str]:
        """Return those of some Dag runs that have no claim, and that a try which gives outcomes has not heard of."""
        claimed = {each.run_id for each in (self._own, *self._others)}
        known = [unpacked(each.claim.runs) for each in self.earlier() if each.objection is None]
        return [run for run in ended if run not in claimed and any(hash_of_run(run) not in each for each in known)]

    def removable(self, now: Sequence[Claim]) -> list[Claim]:
        """
        Once this try is whole: return the claims that no try will need again.

        :param now: All but its own, listed anew.
        """
        absorbed = self._absorbed
        staying = [each for each in now if each.name not in absorbed]
        return [old for old in now if old.name in absorbed and all(old.name in each.after for each in staying)]

    def _judged(self, claim: Claim, latest: Claim | None, unclaimed: Collection[str], is_needed: bool) -> Earlier:
        unseen = [each for each in self._others if each.name not in claim.after and not _are_apart(each, claim)]
        known = unpacked(claim.runs)
        if claim.state == "running":
            reason = f"the task was cut off in the run {claim.run_id}"
        elif claim.state == "outdated" or (latest and not _are_in_order(claim, latest)):
            reason = f"the run {claim.run_id} overlapped with another"
        elif run := next((each for each in unclaimed if hash_of_run(each) not in known), None):
            reason = f"the task was not incremental in the run {run}"
        elif other := next((each for each in unseen if each.touched is None), None):
            where = "an earlier try" if other.run_id == self._own.run_id else f"the run {other.run_id or '(unknown)'}"
            reason = f"{where} may have changed any item since the run {claim.run_id}"
        else:
            touched = unpacked(b"".join(each.touched or b"" for each in unseen))
            return Earlier(claim, is_needed, None, touched, any(claim.name not in each.after for each in unseen))
        return Earlier(claim, is_needed, reason)

    def _wanted(self, among: Collection[str] | None) -> frozenset[str]:
        return (self.after if among is None else self.after & {*among}) - self._absorbed

    def _of_other_runs(self) -> list[Claim]:
        return [each for each in self._others if each.run_id != self._own.run_id]

    def _is_whole(self, claim: Claim) -> bool:
        return claim.state == "whole" and self._replaced.isdisjoint({claim.name, *claim.shares})


def _replaced(own: Claim, others: Sequence[Claim]) -> set[str]:
    """A run may have been deleted and made anew, and then its tries count from 1 again."""
    by_instance: dict[tuple[str, str, int], list[Claim]] = {}
    for each in others:
        by_instance.setdefault(each.instance, []).append(each)
    return {
        old.name
        for old in others
        if old.instance == own.instance
        or any(
            old.name in new.after or (new.try_number > old.try_number and new.name not in old.after)
            for new in by_instance[old.instance]
        )
    }


def _are_apart(one: Claim, other: Claim) -> bool:
    """Say whether they are the same, or parts of a spread task that have no key in common."""
    are_parts = one.input is not None and (one.run_id, one.input) == (other.run_id, other.input)
    return one is other or (are_parts and one.instance != other.instance)


def _are_in_order(one: Claim, other: Claim) -> bool:
    return one.run_id == other.run_id or one.name in other.after or other.name in one.after
