"""The one object through which a run reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import structlog

log = structlog.get_logger(logger_name="taskiter")


class Reporter:
    """Logs the opening line and the closing summary of one try."""

    def __init__(
        self,
        ti: Any,
        *,
        name: str,
        window: range,
        total: int,
        concurrency: int,
        policy: object,
        stored: int,
        running: Callable[[], int],
    ) -> None:
        self._name = name
        self._counts: Counter[str] = Counter()
        log.info(f"Iterating {name} over {len(window):,} items, {concurrency:,} at a time")

    def record(self, batch: Sequence[Any]) -> None:
        self._counts.update(outcome.state for outcome in batch)

    def tick(self) -> None:
        pass

    def close(self, state: str) -> None:
        log.info(f"{self._name} ended as {state}: {dict(self._counts)}")
