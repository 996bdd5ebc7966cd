"""What the outcomes add up to, in memory that does not grow with their number."""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable

from taskiter_runner.core.extent import Extent
from taskiter_runner.core.outcome import Outcome
from taskiter_runner.core.policy import failures_allowed
from taskiter_runner.engine.retries import FORBID_A_RETRY
from taskiter_runner.sdk.assets import AssetEvents
from taskiter_runner.storage import rows
from taskiter_runner.storage.results.keyed import MOST_SEPARATE

FAILURES_NAMED = 5


class Totals:
    """
    For one thread at a time.

    :param is_closed: Says whether ``fail_fast`` lets no more items start.
    """

    def __init__(self, extent: Extent, tolerated: int | str, is_closed: Callable[[], bool] = lambda: False) -> None:
        self.skipped = self.failed = 0
        self.held = 0
        """How many of the failures are an earlier try's, which a rerun of other items leaves as they are."""
        self.keys: set[str] = set()
        """The XCom keys that items pushed, until there are too many for each to have a column."""
        self.assets = AssetEvents()
        self.first_failures: list[Outcome] = []
        """Those with the lowest indexes, in order."""
        self.forbids_retry: Outcome | None = None
        self.extent = extent
        self.tolerated = tolerated
        self._is_closed = is_closed

    @property
    def succeeded(self) -> int:
        return self.assets.successes

    @property
    def finished(self) -> int:
        return self.succeeded + self.skipped + self.failed

    @property
    def unfinished(self) -> int:
        return len(self.extent.indexes) - self.finished

    @property
    def allowed(self) -> int:
        """How many items may fail. A percentage of an input of unknown length is final only at its end."""
        return failures_allowed(self.tolerated, self.extent.total)

    @property
    def has_too_many_failures(self) -> bool:
        """Once the items have ended. Over a source, ``fail_fast`` may have judged by a part of them."""
        return self.failed > self.allowed or (self._is_closed() and (self.unfinished > 0 or not self.extent.is_known))

    def add(self, batch: list[Outcome]) -> None:
        """Raises if the items have passed a limit."""
        others = [outcome for outcome in batch if outcome.state != "success"]
        failed = [outcome for outcome in others if outcome.state == "failed"]
        self.skipped += len(others) - len(failed)
        self.assets.successes += len(batch) - len(others)
        self._add_failures(failed)
        for row in [row for outcome in batch if (row := outcome.row) and "\t" in row]:
            self._add_extras(rows.extras_of(row))

    def add_keys(self, extras: str) -> None:
        if len(self.keys) <= MOST_SEPARATE:
            self.keys.update(key for key, _ in rows.pushed_in(extras))

    def _add_failures(self, failed: list[Outcome]) -> None:
        self.failed += len(failed)
        first = self.first_failures
        for outcome in failed:
            self.held += outcome.kept
            if len(first) < FAILURES_NAMED or outcome.index < first[-1].index:
                insort(first, outcome, key=lambda each: each.index)
                del first[FAILURES_NAMED:]
            if self.forbids_retry is None and isinstance(outcome.error, FORBID_A_RETRY):
                self.forbids_retry = outcome

    def _add_extras(self, extras: str) -> None:
        self.add_keys(extras)
        if assets := rows.assets_in(extras):
            self.assets.add(assets)
