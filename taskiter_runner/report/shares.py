"""Adds up the reports of a spread task's shares."""

from __future__ import annotations

import heapq
import zlib
from collections.abc import Sequence

from msgspec.structs import astuple, replace

from taskiter_runner.report.format import MAX_SLOWEST, MAX_STEPS, Cause, Counts, ItemMap, Report, State, Timeline

_MAX_LISTED = 5000


def add_up(shares: Sequence[Report], state: State) -> Report:
    """Return one report over the whole input, in which the items of absent shares are unfinished."""
    total = shares[0].total
    started_at = min(share.started_at for share in shares)
    updated_at = max(share.updated_at for share in shares)
    failures = [failure for share in shares for failure in share.failures]
    cut = {what for share in shares for what in share.cut} | ({"failures"} if len(failures) > _MAX_LISTED else set())
    bits = sum(int.from_bytes(share.failed_bits(), "little") << share.start for share in shares)
    return replace(
        shares[0],
        state=state,
        try_number=max(share.try_number for share in shares),
        started_at=started_at,
        updated_at=updated_at,
        start=0,
        stop=total,
        concurrency=sum(share.concurrency for share in shares),
        counts=Counts(*map(sum, zip(*(astuple(share.counts) for share in shares), strict=True))),
        map=_map(shares, total),
        timeline=_timeline(shares, started_at, updated_at - started_at),
        latency=list(map(sum, zip(*(share.latency for share in shares), strict=True))),
        slowest=heapq.nlargest(
            MAX_SLOWEST, (item for share in shares for item in share.slowest), key=lambda item: item.seconds
        ),
        causes=_causes(shares),
        failures=heapq.nsmallest(_MAX_LISTED, failures, key=lambda failure: failure.index),
        failed_bitmap=zlib.compress(bits.to_bytes((bits.bit_length() + 7) // 8, "little")),
        cut=sorted(cut),
    )


def _map(shares: Sequence[Report], total: int) -> ItemMap:
    size = shares[0].map.cell_size
    layers = [[0] * -(-total // size) for _ in range(4)]
    for share in shares:
        for whole, part in zip(layers, astuple(share.map)[2:], strict=True):
            for cell, count in enumerate(part, share.map.first):
                whole[cell] += count
    return ItemMap(size, 0, *layers)


def _timeline(shares: Sequence[Report], started_at: float, seconds: float) -> Timeline:
    step = max(share.timeline.step for share in shares)
    while seconds >= step * MAX_STEPS:
        step *= 2
    steps = int(seconds / step) + 1
    whole = Timeline(step, [0] * steps, [0] * steps, [0] * steps if shares[0].timeline.width else [])
    for share in shares:
        part = share.timeline
        widths: dict[int, int] = {}
        for number, (ended, failed) in enumerate(zip(part.ended, part.failed, strict=True)):
            at = min(int((share.started_at - started_at + (number + 0.5) * part.step) / step), steps - 1)
            whole.ended[at] += ended
            whole.failed[at] += failed
            widths |= {at: part.width[number]} if whole.width and part.width else {}
        width = 0
        for at in range(min(widths), max(widths) + 1) if widths else ():
            whole.width[at] += (width := widths.get(at, width))
    return whole


def _causes(shares: Sequence[Report]) -> list[Cause]:
    causes: dict[str, Cause] = {}
    for share in shares:
        for cause in share.causes:
            causes.setdefault(cause.id, replace(cause, count=0)).count += cause.count
    return sorted(causes.values(), key=lambda cause: (cause.id == "other", -cause.count))
