"""Counters, gauges and timers, through Airflow's own metrics."""

from __future__ import annotations

import random
from collections import deque
from datetime import timedelta
from typing import Any

from airflow.sdk.observability.stats import Stats

from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.report.format import Counts, Report

_COUNTERS = ("success", "kept", "skipped", "failed", "retries")


class Metrics:
    """`sample` may run on one thread while `emit` runs on another."""

    def __init__(self, tags: dict[str, Any]) -> None:
        self._tags = tags
        self._emitted = Counts()
        self._durations: deque[float] = deque(maxlen=100)
        self._random = random.Random()  # Users may have seeded the shared one.

    def sample(self, rows: OutcomeBlock) -> None:
        """Note one item's duration: a timer for every item would cost more than the item."""
        if rows:
            self._durations.append((self._random.choice(rows.microseconds) or 0) / 1e6)

    def emit(self, report: Report) -> None:
        before, self._emitted = self._emitted, report.counts
        for name in _COUNTERS:
            if increase := getattr(self._emitted, name) - getattr(before, name):
                Stats.incr(f"taskiter.items.{name}", increase, tags=self._tags)
        Stats.gauge("taskiter.items.running", report.counts.running, tags=self._tags)
        Stats.gauge("taskiter.items.remaining", report.size - report.counts.done, tags=self._tags)
        while self._durations:
            Stats.timing("taskiter.item.duration", timedelta(seconds=self._durations.popleft()), tags=self._tags)
        if report.state != "running":
            tags = {**self._tags, "state": report.state}
            Stats.timing("taskiter.iteration.duration", timedelta(seconds=report.seconds), tags=tags)
