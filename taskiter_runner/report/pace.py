"""Figures that follow from a report."""

from __future__ import annotations

import math
from bisect import bisect_left
from itertools import accumulate, groupby

import msgspec

from taskiter_runner.report.format import LATENCY_EDGES, Report, RunningItem

_OVERDUE_SECONDS = 5
_OVERDUE_FACTOR = 3
_LATE_SECONDS, _STALLED_SECONDS = 2, 10
"""After so long with no item ending, the time left is unknown; and the rate is 0."""
_FULL = 0.8


class Pace(msgspec.Struct):
    items_per_second: float
    """Lately, while the task runs; afterwards, over the whole try."""
    seconds_left: float | None
    """A guess. None if nothing can be said, as when an item is overdue by more than the others need."""
    median_seconds: float | None
    p95_seconds: float | None
    p99_seconds: float | None


def pace_of(report: Report) -> Pace:
    percentiles = [_percentile(report, share) for share in (0.5, 0.95, 0.99)]
    ended, step = report.timeline.ended, report.timeline.step
    if report.state != "running":
        return Pace(sum(ended) / report.seconds if report.seconds > 0 else 0.0, None, *percentiles)
    # Items may end in waves, if they are slow or a limit holds them. The time since the last is work towards the next.
    last = max((at for at, count in enumerate(ended) if count), default=0)
    first, idle = _recent_start(report, last), max(0.0, report.seconds - (report.timeline.last or (last + 1) * step))
    gaps = (len(list(steps)) + 1 for has_ends, steps in groupby(ended[first:last], bool) if not has_ends)
    usual = max(max(gaps, default=0) * step, percentiles[-1] or 0.0)
    is_late = idle > max(_LATE_SECONDS, _OVERDUE_FACTOR * usual)
    if is_late and idle > _STALLED_SECONDS:
        return Pace(0.0, None, *percentiles)
    seconds = report.seconds - (underway := min(idle, usual)) - first * step
    rate = sum(ended[first:]) / seconds if seconds > 0 else 0.0
    left = _to_run(report, rate * (percentiles[1] or 0)) / rate - underway if rate and report.is_total_known else 0
    if is_late or left <= 0 or any(item.seconds > left for item in _overdue(report)):
        return Pace(rate, None, *percentiles)
    is_paused = any(wait.reason == "paused" for wait in report.waits)
    due = [*(item.retry_in or 0 for item in report.unfinished), *(wait.seconds or 0 for wait in report.waits)]
    return Pace(rate, None if is_paused else max([left, *due]), *percentiles)


def _to_run(report: Report, usually_running: float) -> float:
    """Return about how many items' worth of time is left, or 0 if there is nothing to go by."""
    counts = report.counts
    if counts.unchecked and not counts.kept + counts.outdated:
        return 0
    items = report.without_outcome + counts.unchecked * counts.outdated / (counts.kept + counts.outdated or 1)
    at_once = _items_at_once(report)
    # Where the width sets the pace, a last round that is not full takes as long as a full one.
    return math.ceil(items / at_once) * at_once if usually_running >= _FULL * at_once else items


def _items_at_once(report: Report) -> int:
    return max(1, [report.concurrency, *report.timeline.width][-1] * (report.batch_size or 1))


def _overdue(report: Report) -> list[RunningItem]:
    """Return the items that have been running for far longer than nearly all others took."""
    usual = _percentile(report, 0.99) or 0
    return [item for item in report.longest_running if item.seconds > max(_OVERDUE_SECONDS, _OVERDUE_FACTOR * usual)]


def _recent_start(report: Report, last: int) -> int:
    """Look back far enough to see 10 seconds and a few rounds of items, and to the end of the round before those."""
    ended, seen, enough = report.timeline.ended, 0, 5 * _items_at_once(report)
    for at in range(last, 0, -1):
        seen, steps = seen + ended[at], last + 1 - at
        if steps >= 20 and steps * report.timeline.step >= 10 and seen >= enough and ended[at - 1]:
            return at
    return 0


def _percentile(report: Report, share: float) -> float | None:
    """Estimate from the histogram, whose buckets are 26% wide."""
    totals = list(accumulate(report.latency))
    if not totals or not totals[-1]:
        return None
    rank = share * totals[-1]
    bucket = bisect_left(totals, rank)
    above = (totals[bucket] - rank) / report.latency[bucket]
    estimate: float = LATENCY_EDGES[bucket] * 10 ** (-above / 10)
    return min(estimate, report.slowest[0].seconds) if report.slowest else estimate
