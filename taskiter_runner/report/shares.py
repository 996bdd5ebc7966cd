"""Adds up the reports of a spread task's shares."""

from __future__ import annotations

import heapq
import zlib
from collections.abc import Sequence
from itertools import accumulate
from operator import attrgetter

from msgspec.structs import astuple, replace

from taskiter_runner.core.outcome import Fault, StepCounts
from taskiter_runner.core.wait import MAX_WAITS
from taskiter_runner.report.causes import MOST_VARIANTS, OTHER, CauseIds, are_data, ids_of, largest_family
from taskiter_runner.report.format import (
    MAX_SLOWEST,
    MAX_STEPS,
    Cause,
    Counts,
    ItemMap,
    Report,
    ShareTime,
    State,
    Timeline,
)

_MAX_LISTED = 5000
_SECONDS = attrgetter("seconds")


def add_up(shares: Sequence[Report], state: State) -> Report:
    """Return one report over the whole input, in which the items of absent shares are unfinished."""
    total = shares[0].total
    started_at = min(share.started_at for share in shares)
    updated_at = max(share.updated_at for share in shares)
    offsets, seconds = _without_pauses(shares)
    causes, renamed = causes_of(shares)
    failures = [failure for share in shares for failure in share.failures]
    cut = {what for share in shares for what in share.cut} | ({"failures"} if len(failures) > _MAX_LISTED else set())
    bits = sum(int.from_bytes(share.failed_bits(), "little") << share.start for share in shares)
    return replace(
        shares[0],
        state=state,
        try_number=max(share.try_number for share in shares),
        started_at=started_at,
        updated_at=updated_at,
        idle_seconds=round(updated_at - started_at - seconds, 3),
        start=0,
        stop=total,
        own=None,
        share=None,
        shares=sorted(map(_time_of, shares, range(len(shares))), key=attrgetter("number")),
        waits=[wait for share in shares for wait in share.waits][:MAX_WAITS],
        concurrency=_concurrency(shares),
        counts=Counts(*map(sum, zip(*(astuple(share.counts) for share in shares), strict=True))),
        map=_map(shares, total),
        timeline=_timeline(shares, offsets, seconds),
        latency=list(map(sum, zip(*(share.latency for share in shares), strict=True))),
        slowest=heapq.nlargest(MAX_SLOWEST, (item for share in shares for item in share.slowest), key=_SECONDS),
        longest_running=heapq.nlargest(
            MAX_SLOWEST, (item for share in shares for item in share.longest_running), key=_SECONDS
        ),
        unfinished=[item for share in shares for item in share.unfinished],
        most_searched=min(share.most_searched for share in shares),
        causes=causes,
        failures=[
            replace(failure, cause=renamed.get(failure.cause, failure.cause))
            for failure in heapq.nsmallest(_MAX_LISTED, failures, key=lambda failure: failure.index)
        ],
        failed_bitmap=zlib.compress(bits.to_bytes((bits.bit_length() + 7) // 8, "little")),
        cut=sorted(cut),
        steps=[_step(each) for each in zip(*(share.steps for share in shares), strict=False)],
        storing=next(filter(None, (share.storing for share in shares)), None),
        not_kept=next(filter(None, (share.not_kept for share in shares)), None),
        error=next(filter(None, (share.error for share in shares)), None),
    )


def _time_of(share: Report, position: int) -> ShareTime:
    number = position if share.share is None else share.share  # An earlier release did not say.
    return ShareTime(number, share.state, share.size, share.counts.done, round(share.updated_at - share.started_at, 3))


def as_kept(report: Report) -> Report:
    """Return the report of a share that a later try of the others has left alone: nothing in it has run since."""
    counts, cells = report.counts, report.map
    none, kept = [0] * len(cells.kept), list(map(sum, zip(cells.success, cells.kept, cells.skipped, strict=True)))
    return replace(
        report,
        counts=Counts(kept=counts.done - counts.failed, failed=counts.failed, unchanged=counts.unchanged),
        map=replace(cells, success=none, kept=kept, skipped=none),
        timeline=Timeline(0.25, [], [], report.timeline.width[:1]),
        latency=[0] * len(report.latency),
        slowest=[],
        steps=[
            replace(step, success=0, kept=step.kept + step.success, calls=0, seconds=0.0, least_seconds=0.0)
            for step in report.steps
        ],
        idle_seconds=report.updated_at - report.started_at,
        not_kept=None,
    )


def _step(shares: Sequence[StepCounts]) -> StepCounts:
    """Its width and its least time are those of one share."""
    sums = {
        name: sum(getattr(each, name) for each in shares)
        for name in ("success", "kept", "skipped", "failed", "waiting", "calls", "seconds")
    }
    return replace(shares[0], **sums, least_seconds=max(each.least_seconds for each in shares))


def _without_pauses(shares: Sequence[Report]) -> tuple[list[float], float]:
    """Return when each share began and when the last one ended, on a clock that stands still while none is running."""
    offsets, running, until = [0.0] * len(shares), 0.0, 0.0
    for number, share in sorted(enumerate(shares), key=lambda pair: pair[1].started_at):
        until = max(until, share.started_at)
        offsets[number] = max(0.0, running - (until - share.started_at))
        end = share.started_at + share.seconds
        running, until = running + max(0.0, end - until), max(until, end)
    return offsets, running


def _concurrency(shares: Sequence[Report]) -> int:
    """Return that of the shares that are running, or else the most that there was at one time."""
    if now := sum(share.concurrency for share in shares if share.state == "running"):
        return now
    shares = [share for share in shares if share.seconds] or shares
    changes = [(share.started_at, 0, share.concurrency) for share in shares]
    changes += [(share.updated_at, 1, -share.concurrency) for share in shares]
    return max(accumulate(change for *_, change in sorted(changes)))


def _map(shares: Sequence[Report], total: int) -> ItemMap:
    size = shares[0].map.cell_size
    layers = [[0] * -(-total // size) for _ in range(4)]
    for share in shares:
        for whole, part in zip(layers, astuple(share.map)[2:], strict=True):
            for cell, count in enumerate(part, share.map.first):
                whole[cell] += count
    return ItemMap(size, 0, *layers)


def _timeline(shares: Sequence[Report], offsets: list[float], seconds: float) -> Timeline:
    step = max(share.timeline.step for share in shares)
    while seconds >= step * MAX_STEPS:
        step *= 2
    steps = int(seconds / step) + 1
    whole = Timeline(step, [0] * steps, [0] * steps, [0] * steps if shares[0].timeline.width else [])
    for share, offset in zip(shares, offsets, strict=True):
        part = share.timeline
        whole.last = whole.last if part.last is None else max(whole.last or 0, offset + part.last)
        widths: dict[int, int] = {}
        for number, (ended, failed) in enumerate(zip(part.ended, part.failed, strict=True)):
            at = min(int((offset + (number + 0.5) * part.step) / step), steps - 1)
            whole.ended[at] += ended
            whole.failed[at] += failed
            widths |= {at: part.width[number]} if whole.width and part.width else {}
        width = 0
        last = steps - 1 if share.state == "running" else max(widths, default=0)
        for at in range(min(widths), last + 1) if widths else ():
            whole.width[at] += (width := widths.get(at, width))
    return whole


def causes_of(shares: Sequence[Report]) -> tuple[list[Cause], dict[str, str]]:
    """Return them, and the new ids of those that are no longer told apart."""
    found = [cause for share in shares for cause in share.causes]
    variants: dict[str | None, set[str]] = {}
    for cause in found:
        variants.setdefault(cause.variant_of, set()).add(cause.id)
    renamed = {
        each: shape
        for shape, ids in variants.items()
        if shape and (are_data(ids, shape) or shape in variants.get(None, ()))
        for each in ids
    }
    renamed |= _families_of(found)
    causes: dict[str, Cause] = {}
    for cause in found:
        key = renamed.get(cause.id, cause.id)
        variant_of = None if cause.id in renamed else cause.variant_of
        whole = causes.setdefault(key, replace(cause, id=key, count=0, variant_of=variant_of))
        whole.count += cause.count
        whole.varies |= cause.varies or cause.message != whole.message
    return sorted(causes.values(), key=lambda cause: (cause.id == OTHER, -cause.count)), renamed


def _families_of(causes: Sequence[Cause]) -> dict[str, str]:
    """Return the family of each that has one in some share, or in all of them together."""
    ids = {cause.id: ids_of(Fault(cause.type, cause.message, cause.where)) for cause in causes}
    families = {key for key, each in ids.items() if key in each.families}
    alone = {key: each for key, each in ids.items() if key in (each.variant, each.shape)}

    def without_family() -> list[CauseIds]:
        return list({each.shape: each for each in alone.values() if families.isdisjoint(each.families)}.values())

    while family := largest_family(without_family(), MOST_VARIANTS + 1):
        families.add(family)
    return {key: family for key, each in alone.items() for family in each.families[::-1] if family in families}
