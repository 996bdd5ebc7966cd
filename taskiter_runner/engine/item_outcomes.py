"""What a group's item hands to the recorder: the steps that it has ended while in flight, and then its outcome."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

from taskiter_runner.core.block import Slice
from taskiter_runner.core.flight import Flight, XComs
from taskiter_runner.core.graph import RETURN_KEY, Graph, step_key
from taskiter_runner.core.outcome import Outcome, StepCounts, StepRow
from taskiter_runner.core.outcome_block import SKIPPED, SUCCESS, UNFINISHED, WITHDRAWN
from taskiter_runner.items.builder import Builder
from taskiter_runner.sdk import assets

log = logging.getLogger("taskiter")

_MOST_LOGGED = 10


class Progress(NamedTuple):
    """What an item in flight has got done since it was last asked."""

    item: Slice
    steps: list[StepRow]
    pushes: XComs


class ItemOutcomes:
    """
    Any thread may use it.

    :param builder: The group's.
    :param counts: Each step's, to which it adds those that an item has kept or skipped.
    """

    def __init__(self, graph: Graph, builder: Builder, counts: Sequence[StepCounts]) -> None:
        self._graph, self._counts = graph, counts
        self._labels, self._try_number = builder.labels, builder.parent.ti.try_number
        self._ends, self._all = graph.ends, range(len(graph.nodes))
        self._deciding = graph.leaves if graph.result is None else [graph.result]
        """An item is skipped if all of these are."""
        self._handled = self._tolerated = 0

    def outcome_of(self, flight: Flight) -> Outcome:
        result, microseconds = self._graph.result, int((monotonic() - flight.began) * 1e6)
        outcome = Outcome(None, flight.item, [None], None, None, None, None, None, microseconds)
        outcome.steps, outcome.has_particulars = tuple(flight.rows), False  # The garbage collector drops a tuple.
        if flight.has_particulars:
            self._add_particulars(flight, outcome)
        if outcome.errors or outcome.skips:
            result = None
        elif result is not None and (xcoms := flight.xcoms[result]):
            outcome.values[0] = xcoms.get(RETURN_KEY)
        outcome.pushed = flight.pushes(self._all, result) or None
        return outcome

    def _add_particulars(self, flight: Flight, outcome: Outcome) -> None:
        rows = flight.rows
        for at, row in enumerate(rows):
            counts = self._counts[at]
            counts.skipped += row.state == SKIPPED
            counts.kept += row.state == SUCCESS and row.try_number != self._try_number
        outcome.attempts = max(1, *(row.attempts for row in rows))
        outcome.is_unflushed = any(row.owes_flush for row in rows)
        outcome.assets = assets.joined(row.assets for row in rows)
        if (failed := flight.failed_step(self._ends)) is not None:
            outcome.errors, outcome.failed_step = {0: flight.errors[failed]}, rows[failed].name
        elif all(flight.states[at] == SKIPPED for at in self._deciding):
            outcome.skips = {0: next((row.error for row in rows if row.state == SKIPPED and row.error), "")}
        if flight.errors and not outcome.errors:
            self._log_handled(flight)
        outcome.has_particulars = bool(outcome.errors or outcome.skips or outcome.is_unflushed)

    def _log_handled(self, flight: Flight) -> None:
        self._handled += 1
        for at, error in flight.errors.items() if self._handled <= _MOST_LOGGED else ():
            name = self._labels.name(flight.item.index, flight.label)
            step = self._graph.nodes[at].name
            log.warning("%s: the step %s failed, and the trigger rules let the item go on", name, step, exc_info=error)

    def log_tolerated(self, flight: Flight, row: StepRow) -> None:
        self._tolerated += 1
        if self._tolerated <= _MOST_LOGGED:
            log.warning(
                "%s: in the step %s, %s", self._labels.name(flight.item.index, flight.label), row.name, row.error
            )

    def progress_of(self, flight: Flight) -> Progress:
        unsaved, flight.unsaved = sorted(set(flight.unsaved)), []
        rows = [
            flight.rows[at] or StepRow(self._graph.nodes[at].name, WITHDRAWN, self._try_number, 0) for at in unsaved
        ]
        progress = Progress(flight.item, rows, flight.pushes(at for at in unsaved if flight.rows[at]))
        for at, calls in flight.fan_outs.items():
            if (xcoms := calls.take_unsaved()) and flight.states[at] != SUCCESS:  # Or it only runs for its value.
                progress.steps.append(
                    StepRow(
                        self._graph.nodes[at].name,
                        UNFINISHED,
                        self._try_number,
                        flight.busy[at],
                        has_context=flight.has_context,
                    )
                )
                progress.pushes.update({step_key(progress.steps[-1].name, key): text for key, text in xcoms.items()})
        return progress
