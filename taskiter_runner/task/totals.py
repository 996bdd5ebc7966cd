"""What the outcomes add up to, in memory that does not grow with their number."""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable, Sequence

from taskiter_runner.core.extent import Extent
from taskiter_runner.core.outcome import FailedItem, StepCounts
from taskiter_runner.core.outcome_block import SKIPPED, SUCCESS, OutcomeBlock
from taskiter_runner.core.policy import failures_allowed
from taskiter_runner.engine.retries import FORBID_A_RETRY
from taskiter_runner.sdk.assets import AssetEvents
from taskiter_runner.storage.results.keyed import MOST_SEPARATE

FAILURES_NAMED = 5


class Totals:
    """
    For one thread at a time.

    :param is_closed: Says whether ``fail_fast`` lets no more items start.
    :param brake: Says what ``stop_after`` has stopped, if anything.
    """

    def __init__(
        self,
        extent: Extent,
        tolerated: int | str,
        is_closed: Callable[[], bool] = lambda: False,
        steps: Callable[[], list[StepCounts]] = list,
        brake: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.skipped = self.failed = 0
        self.held = 0
        """How many of the failures are an earlier try's, which a rerun of other items leaves as they are."""
        self.keys: set[str] = set()
        """The XCom keys that items pushed, until there are too many for each to have a result."""
        self.assets = AssetEvents()
        self.first_failures: list[FailedItem] = []
        """Those with the lowest indexes, in order."""
        self.forbids_retry: FailedItem | None = None
        self.extent = extent
        self.tolerated = tolerated
        self._is_closed = is_closed
        self._steps = steps
        self._brake = brake

    @property
    def ends_of_steps(self) -> tuple[list[str], list[str]]:
        """The steps of a group that some item has skipped, and those at which some item has succeeded."""
        steps = self._steps()
        return [each.name for each in steps if each.skipped], [each.name for each in steps if each.success + each.kept]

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
    def braked_by(self) -> str | None:
        """Once the items have ended: why ``stop_after`` has left some of them unfinished, if it has."""
        return self._brake() if self.unfinished > 0 or not self.extent.is_known else None

    @property
    def has_too_many_failures(self) -> bool:
        """Once the items have ended. Over a source, ``fail_fast`` may have judged by a part of them."""
        is_cut_short = self._is_closed() and (self.unfinished > 0 or not self.extent.is_known)
        return self.failed > self.allowed or is_cut_short or self.braked_by is not None

    def add(self, states: Sequence[int], failures: Sequence[FailedItem], rows: OutcomeBlock) -> None:
        """
        Raises if the items have passed a limit.

        :param rows: With at least those that have pushed XComs or asset events.
        """
        self.skipped += states.count(SKIPPED)
        self.assets.successes += states.count(SUCCESS)
        self.failed += len(failures)
        first = self.first_failures
        for failure in failures:
            self.held += failure.error is None
            if len(first) < FAILURES_NAMED or failure.index < first[-1].index:
                insort(first, failure, key=lambda each: each.index)
                del first[FAILURES_NAMED:]
            if self.forbids_retry is None and isinstance(failure.error, FORBID_A_RETRY):
                self.forbids_retry = failure
        self.add_keys(rows)
        for assets in filter(None, rows.assets):
            self.assets.add(assets)

    def add_keys(self, rows: OutcomeBlock) -> None:
        for pushed in filter(None, rows.pushes):
            if len(self.keys) <= MOST_SEPARATE:
                self.keys.update(pushed)
