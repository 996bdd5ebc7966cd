"""
The invariants. Items, sources and resources note their starts and ends, and a proxy sees every request.

- The result: Every value is what a clean run gives for the present input, and comes from an execution that finished.
  None is from before a clear of the finished task, an upstream's second run, or a rerun that chose its item.
- The records: In the end, each has its item's key, state and try, and a failure has its input and error. After a try
  that did not succeed, they can be read and claim no false success. If that try had the time and the API, they hold
  every item that its checkpoint does.
- Sources and resources: None is closed twice, or under a running item before a stop. Each that was opened is closed,
  unless the task itself got SIGKILL.
- No false success: A stopped try never sends a success to the API.
- Repeats: No item runs again if a rerun did not choose it, if the server took its checkpoint, or if it finished over
  2 s before the fault. After a signal that can be caught, no more run again than can have been in flight, and those
  of the last 0.1 s if the task had a child process, as a group with a step in worker processes has.
- A group's steps: Each gets the values of the right steps, in order, for its own item, and none that is out of date
  or was cut short. The rule for repeats holds for each stored step, and ``carry`` runs again only where ``work`` may.
  A keyed item that has moved starts anew unless all its steps have ended. So may one of a group with a join after a
  try that could not store its end, unless only the join is left, as that could have been a clean-up.
- Writes: None is above 200,000 bytes. One that was refused is not repeated as it was, and does not fail the try.
  Under a limit every finished item gets a checkpoint, and otherwise each that finished after the last refusal does.
- A cleared upstream: The try succeeds, or its log says which upstream changed. The result shows any value that was
  lost or doubled, in that try or in an outcome that a retry kept.
- on_kill(): It ran at most once for each item, and it did run for the item that was held.
- The stop: The task's process is gone within 3 s, and at most one call a slot started after its SIGTERM handler or an
  ``on_kill()`` had run.
- Nothing is left: No process; and after success no checkpoint, none of its objects and no request for a rerun, except
  as the documented limits allow, or where writes landed late.

The times are the default options. A busy machine does not widen them by a margin: only time that was measured to be
someone else's is taken off. That is, from the 2 s, the time that a checkpoint write waited for the API; and from the
3 s, the longest that Linux reports one of the task's threads waiting for a CPU, and after a timeout also the wait for
the API to take the failure. A resource may stay open if such a thread waited for 0.3 s, the time that each stage of
closing has. Repeats are not judged where the task warned that a failed request or a cleared instance kept it from
reading its checkpoint or its upstream, nor once the removal of a checkpoint has landed late.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from taskiter_conformance.chaos.journal import step_of
from taskiter_conformance.chaos.one_try import Broken, Try
from taskiter_conformance.chaos.order import Found, expected_value
from taskiter_conformance.chaos.plan import WORK, Plan, Strike
from taskiter_conformance.chaos.saboteur import Write

CHECKPOINT_SECONDS = 2
GRACE_SECONDS = 3
MOST_BYTES = 200_000
_FAILS_WITHIN = 0.7
_CLOSES_WITHIN = 0.1
_DOUBT_SECONDS = 0.1
_PLANNED = "ConnectionError: as planned"
_LEAVE_THE_API_ALONE = ("sigterm-task", "sigterm-supervisor", "timeout", "upstream-cleared")


@dataclass
class TryRecords:
    """What a try has stored."""

    is_final: bool
    succeeded: set[tuple[int, int]]
    """Each item, with the try in which it is said to have run."""


@dataclass
class Promise:
    """Items for which no later try may run a step."""

    items: set[int]
    because: str
    but_for: int = 0
    """How many of them may have been in flight: they had said that they were done, and had yet to return."""
    step: str = WORK


def check_stop(tried: Try) -> None:
    journal, strike, stopped_at = tried.journal, tried.strike, tried.stopped_at
    if strike and tried.was_struck and strike.stops and tried.saboteur.traffic.reported_success:
        raise Broken("a stopped try reported success")
    if tried.left:
        raise Broken(f"processes were left: {', '.join(tried.left)}")
    if twice := [name for name, calls in Counter(entry.detail for entry in journal("on_kill")).items() if calls > 1]:
        raise Broken(f"on_kill() ran more than once for {len(twice)} items")
    if not strike or stopped_at == math.inf:
        return
    could_act = strike.fault != "sigkill-task"
    is_due = could_act and tried.plan.kind == "operator" and strike.stops and journal("held")
    if is_due and tried.held not in journal.items("on_kill"):
        raise Broken(f"on_kill() did not run for item {tried.held}, which was running")
    excused = tried.starved
    if strike.fault == "timeout":  # No SIGKILL follows, so the task stays until the API has taken its failure.
        fails_at = stopped_at + _FAILS_WITHIN * GRACE_SECONDS
        excused += seconds_waited(tried.saboteur.traffic.all_writes, fails_at, tried.last_seen_alive)
    if (took := tried.last_seen_alive - stopped_at) - excused > GRACE_SECONDS:
        raise Broken(f"the task lived {took:.2f} s after it was stopped, and was kept waiting for {excused:.2f} s")
    # From when the task has shown that it knows. Each slot may have taken an item just before.
    seen = min((entry.at for entry in journal("handled") + journal("on_kill")), default=math.inf)
    if len(late := [entry.item for entry in journal("start") if entry.at > seen]) > tried.plan.at_once:
        raise Broken(f"items {_some(late)} started after the stop")


def check_closing(tried: Try) -> None:
    opened, closed = (Counter(entry.detail for entry in tried.journal(event)) for event in ("opened", "closed"))
    if twice := [name for name, times in closed.items() if times > 1]:
        raise Broken(f"the {twice[0]} was closed more than once")
    if any(entry.at < tried.stopped_at for entry in tried.journal("used late")):
        raise Broken("a resource was closed while an item was using it")
    was_killed = tried.was_struck and tried.strike is not None and tried.strike.fault == "sigkill-task"
    if (left := sorted(opened - closed)) and not was_killed and tried.starved < _CLOSES_WITHIN * GRACE_SECONDS:
        raise Broken(f"{len(left)} of {len(opened)} sources and resources were not closed, such as the {left[0]}")


def check_records(tried: Try, records: TryRecords | None, finished: set[tuple[int, int]]) -> None:
    """For a try that did not succeed. ``finished`` has the item and the try of each execution that ever did."""
    traffic, strike = tried.saboteur.traffic, tried.strike
    if records and (false := records.succeeded - finished):
        raise Broken(f"the records say that items {_some(item for item, _ in false)} succeeded, which they did not")
    if records and records.is_final:
        if lacking := traffic.stored - {item for item, _ in records.succeeded}:
            raise Broken(f"items {_some(lacking)} are in the checkpoint, and not in the try's last records")
        return
    could_write = not (tried.was_struck and strike) or strike.fault in _LEAVE_THE_API_ALONE
    delay = seconds_waited(traffic.all_writes, min(tried.stopped_at, tried.saboteur.reached_at), math.inf)
    if traffic.stored and could_write and delay + tried.starved < GRACE_SECONDS / 2:
        raise Broken("a try that had time to store its last records did not")


def check_writes(tried: Try, state: str | None, broken: list[int]) -> None:
    """``broken`` are the items that were meant to fail."""
    traffic, strike = tried.saboteur.traffic, tried.strike
    if traffic.largest_write > MOST_BYTES:
        raise Broken(f"a write had {traffic.largest_write:,} bytes")
    if not strike or not traffic.refused:
        return
    if len({(each.route, each.body) for each in traffic.refused}) < len(traffic.refused):
        raise Broken("a write that was refused as too large was repeated as it was")
    if state != "success" and not broken:
        raise Broken(f"a try ended as {state} because a write was refused as too large")
    # Under a limit, smaller writes are taken. Otherwise the outcomes in the refused ones may be given up.
    since = -math.inf if strike.body_limit else traffic.refused[-1].arrived
    finishes = tried.journal("finish", tried.plan.stored_steps[-1])
    if lost := {entry.item for entry in finishes if entry.at > since} - traffic.stored:
        raise Broken(f"items {_some(lost)} have no checkpoint, though the server would have taken it")


def check_cleared_upstream(tried: Try, state: str | None, broken: list[int], log: str) -> None:
    """If the try succeeded, or kept outcomes for the next, `check_results` shows whether it read the right values."""
    if not (tried.strike and tried.strike.fault == "upstream-cleared") or state == "success" or broken:
        return
    if f"the values of {tried.strike.upstream} changed while this task read them" not in log:
        raise Broken(f"a try ended as {state} after an upstream instance was cleared, and did not say so")


def release_unfinished(moved: set[int], promises: list[Promise], steps: Iterable[str]) -> None:
    """An item that has moved starts anew unless every step of it is promised, as the steps have had its index."""
    finished = moved.intersection(
        *({item for promise in promises if promise.step == step for item in promise.items} for step in steps)
    )
    for promise in promises:
        promise.items = promise.items - (moved - finished)


def release_before_join(tried: Try, promises: list[Promise]) -> None:
    """A group with no side step has no join, and keeps every promise."""
    has_no_end = _is_cut_off(tried) or not all(write.succeeded for write in tried.saboteur.traffic.all_writes[-1:])
    is_cleared = tried.was_struck and tried.strike is not None and tried.strike.fault == "clear"
    if (group := tried.plan.group) and group.side and (has_no_end or is_cleared):
        before = [step for step in tried.plan.stored_steps if step != "last"]
        release_unfinished({item for promise in promises for item in promise.items}, promises, before)


def _is_cut_off(tried: Try) -> bool:
    is_hard = tried.was_struck and tried.strike is not None and tried.strike.fault.startswith("sigkill")
    return is_hard or not all(write.succeeded for write in tried.saboteur.traffic.writes[-1:])


def check_repeats(tried: Try, promises: list[Promise]) -> None:
    started_at = {step: tried.journal.items("start", step) for step in tried.plan.stored_steps}
    started_at[WORK] |= tried.journal.items("start", "carry")  # It may run again only for its reader.
    for promise in promises:
        started = started_at[promise.step]
        if len(repeated := started & promise.items) > promise.but_for:
            where = f" at the step {promise.step}" if tried.plan.group else ""
            raise Broken(f"items {_some(repeated)} ran again{where}, though {promise.because}")
        promise.items, promise.but_for = promise.items - repeated, promise.but_for - len(repeated)


def check_taken(tried: Try, executions: dict[str, int]) -> None:
    """``executions`` is as for `check_results`, and has those of this try."""
    takes = tried.plan.group.takes if tried.plan.group else {}
    for entry in tried.journal("took", None):
        names, who = entry.detail.split(), f"the step {entry.step} of item {entry.item}"
        if (givers := [*map(step_of, names)]) != takes[entry.step]:
            raise Broken(f"{who} got the values of {givers} in place of {takes[entry.step]}")
        for name in names:
            if name not in executions:
                raise Broken(f"{who} got {name}, which is out of date or was cut short")
            if executions[name] != entry.item:
                raise Broken(f"{who} got a value of item {executions[name]}")


def promises_of(tried: Try) -> Iterator[Promise]:
    return (replace(each, step=step) for step in tried.plan.stored_steps for each in _promises_of_step(tried, step))


def _promises_of_step(tried: Try, step: str) -> Iterator[Promise]:
    traffic, finishes = tried.saboteur.traffic, tried.journal("finish", step)
    stored = traffic.stored | {entry.item for entry in finishes if entry.detail in traffic.stored_steps}
    yield Promise(stored, "the server had taken their checkpoint")
    struck_at = min(tried.saboteur.reached_at, tried.stopped_at)
    if struck_at < math.inf:
        old = {
            entry.item
            for entry in finishes
            if struck_at - entry.at - seconds_waited(traffic.writes, entry.at, struck_at) > CHECKPOINT_SECONDS
        }
        yield Promise(old, f"they had finished over {CHECKPOINT_SECONDS} s before the fault")
    if _is_cut_off(tried):
        return
    if tried.was_struck and tried.strike and _may_give_up_outcomes(tried.strike):
        return
    stopped_at = tried.stopped_at
    if stopped_at == math.inf:
        yield Promise({entry.item for entry in finishes}, "their try had ended by itself")
    elif seconds_waited(traffic.writes, stopped_at, math.inf) + tried.starved < GRACE_SECONDS / 2:
        started, ended = (
            sum(entry.at < stopped_at for event in events for entry in tried.journal(event, step))
            for events in (["start"], ["finish", "fail"])
        )
        # A task that has a child drops its last outcomes, as the signal may have reached that child first.
        has_workers_and_threads = tried.plan.group and tried.plan.kind == "process"
        has_doubt = (tried.journal("child") or has_workers_and_threads) and tried.journal("sigterm")
        kept_until = stopped_at - (_DOUBT_SECONDS + tried.starved if has_doubt else 0)
        done = {entry.item for entry in finishes if entry.at < kept_until}
        at_once = tried.plan.at_once if step == WORK else tried.plan.in_flight
        yield Promise(done, "they had finished before the stop", max(0, at_once - (started - ended)))


def check_results(
    found: list[Found], plan: Plan, items: list[list[Any]], shared: list[str], executions: dict[str, int]
) -> None:
    """``executions`` gives the item of each execution whose result may be used."""
    if len(found) != len(items):
        raise Broken(f"there are {len(found)} records of {len(items)} items")
    for each, item in zip(found, items, strict=True):
        number = item[0]
        if number in plan.lost:
            met_the_clear = plan.mapped and str(each.error).startswith("UpstreamChanged")  # In its last attempt.
            error = each.error if met_the_clear else _PLANNED
            _check_record(number, (each.state, each.input, each.error), ("failed", {"item": item}, error))
        elif each.value != (expected := repr(expected_value(plan, item, shared))):
            raise Broken(f"item {number} differs from a clean run: {each.value!s:.80} is not {expected:.80}")
        elif not each.execution or executions.get(each.execution) != number:
            raise Broken(f"item {number} has a result from before a clear or a rerun, or one that was cut short")
        else:
            _check_record(number, (each.state, each.try_number), ("success", int(each.execution.partition("-")[0])))
        _check_record(number, each.key, str(number) if plan.keyed else number)


def _check_record(number: int, said: object, true: object) -> None:
    if said != true:
        raise Broken(f"the record of item {number} has {said!r} in place of {true!r}")


def seconds_waited(writes: Iterable[Write], start: float, end: float) -> float:
    """Return for how much of a span some write was unanswered."""
    total = 0.0
    for write in sorted(writes, key=lambda write: write.sent):
        total += max(0, min(write.answered, end) - max(write.sent, start))
        start = max(start, write.answered)
    return total


def _may_give_up_outcomes(strike: Strike) -> bool:
    """An input that fails stops the running items, and a chunk that is refused however small is left out."""
    if strike.fault == "upstream-cleared":
        return strike.upstream == "items"
    return strike.fault == "too-large" and strike.body_limit is None


def _some(indexes: Iterable[int]) -> str:
    listed = sorted(indexes)
    return ", ".join(map(str, listed[:8])) + (f" and {len(listed) - 8} more" if len(listed) > 8 else "")
