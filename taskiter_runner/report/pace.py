"""Figures that follow from a report."""

from __future__ import annotations

from bisect import bisect_left
from itertools import accumulate

import msgspec

from taskiter_runner.report.format import LATENCY_EDGES, Report, RunningItem

_OVERDUE_SECONDS = 5
_OVERDUE_FACTOR = 3


class Pace(msgspec.Struct):
    items_per_second: float
    """Lately, while the task runs; afterwards, over the whole try."""
    seconds_left: float | None
    """None if nothing can be said, as when an item is overdue by more than the others need."""
    median_seconds: float | None
    p95_seconds: float | None
    p99_seconds: float | None


def pace_of(report: Report) -> Pace:
    running = report.state == "running"
    rate = _rate(report, _recent_steps(report) if running else len(report.timeline.ended))
    left = (report.size - report.counts.done) / rate if running and rate and report.is_total_known else None
    if left is not None and any(item.seconds > left for item in _overdue(report)):
        left = None
    return Pace(rate, left or None, *(_percentile(report, share) for share in (0.5, 0.95, 0.99)))


def _overdue(report: Report) -> list[RunningItem]:
    """Return the items that have been running for far longer than nearly all others took."""
    usual = _percentile(report, 0.99) or 0
    return [item for item in report.longest_running if item.seconds > max(_OVERDUE_SECONDS, _OVERDUE_FACTOR * usual)]


def _recent_steps(report: Report) -> int:
    """Look back far enough to see 10 seconds and a few rounds of items, however slow those are."""
    ended = 0
    for steps, count in enumerate(reversed(report.timeline.ended), 1):
        ended += count
        if steps > 2 and steps * report.timeline.step >= 10 and ended >= 3 * report.concurrency:
            return steps
    return len(report.timeline.ended)


def _rate(report: Report, steps: int) -> float:
    first = len(report.timeline.ended) - steps
    seconds = report.seconds - first * report.timeline.step
    return sum(report.timeline.ended[first:]) / seconds if seconds > 0 else 0.0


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
