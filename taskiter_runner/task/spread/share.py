"""One share of a spread task: which indexes it runs, and what it leaves for the collector."""

from __future__ import annotations

from airflow.sdk.exceptions import AirflowFailException

from taskiter_runner.core.extent import Extent, Selection, packed
from taskiter_runner.inputs.items import Items
from taskiter_runner.items.parent import Parent
from taskiter_runner.storage import finals
from taskiter_runner.storage.keys import SHARE_KEY
from taskiter_runner.storage.results.format import VERSION, to_stored
from taskiter_runner.storage.results.summary import SUMMARY_FIELDS, Summary
from taskiter_runner.storage.xcom_access import XComWriter
from taskiter_runner.task.handles import Results
from taskiter_runner.task.spread import carrying_on, dealing, identity


class Share:
    """For one thread, which calls `open` and then `hand_over`."""

    def __init__(self, number: int, across: int) -> None:
        self.number = number
        self.across = across
        self.at_once = max(1, across)
        """How many shares may run at the same time, as far as a task can tell."""
        self.follows_another = False
        """Whether it has had to wait for another share to end, and takes over that one's part of each rate."""

    def open(self, parent: Parent) -> tuple[Items, Extent]:
        """Return the whole input, and this share's indexes in it."""
        # Before the input is read: if that changes in between, the collector finds this digest out of date.
        self._identity = identity.of(parent)
        items = parent.recipe.open(parent.context, parent.stop.check)
        if items.total is None:
            raise AirflowFailException(f"{parent.name} can't be spread, as the length of its input is not known")
        if items.total and not self.across:
            raise AirflowFailException(f"{parent.name} can't spread {items.total:,} items across 0 task instances")
        node = parent.node
        bounds = node.max_active_tis_per_dag, node.max_active_tis_per_dagrun, node.dag.max_active_tasks
        places = min([self.at_once, *(each for each in bounds if each and each > 0)])
        self.at_once, self.follows_another = min(places, items.total or places), self.number >= places
        self._total, self._indexes = items.total, self._own_indexes(parent, items, items.total)
        return items, Extent(self._total, self._indexes)

    def _own_indexes(self, parent: Parent, items: Items, total: int) -> range | Selection:
        if self.across <= 1 or carrying_on.has_windows(parent, self.across):
            return dealing.window(self.number, self.across, total)
        return dealing.dealt(self.number, self.across, items, parent.policy.key, parent.stop.check)

    @property
    def layout(self) -> str:
        """Once it is open."""
        return identity.layout(self._identity, self.across)

    def hand_over(self, parent: Parent, results: Results) -> None:
        summary = Summary(
            version=VERSION,
            number=self.number,
            across=self.across,
            total=self._total,
            start=self._indexes.start,
            stop=self._indexes.stop,
            own=packed(self._indexes),
            identity=self._identity,
            skipped=results.skipped,
            failed=results.failed,
            result=results.handle,
            pushed=results.pushed,
            try_number=parent.ti.try_number,
            map_index=parent.ti.map_index,
            assets=results.assets.to_stored(),
            skipped_steps=results.skipped_steps,
            succeeded_steps=results.succeeded_steps,
        )
        stored = XComWriter(parent.ti, parent.stop.check).shrunk(to_stored(summary), keep=SUMMARY_FIELDS)
        parent.stop.check()
        finals.push(parent.ti, SHARE_KEY, stored)
