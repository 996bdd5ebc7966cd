"""
Taking the items of a group from step to step. The rules:

- Only so many items are in flight, and one begins only when another has ended. So no queue needs a bound of its own,
  and no step ever waits for room in the next.
- Whoever ends a call queues the item's next ones. A thread whose lane has those too goes on with them itself.
- A step's callbacks run before its outcome counts, so none is ever owed.
- A short batch starts once no item can join it: none in flight is yet to reach the step, and no other can begin.
- An item whose step ``stop_after`` keeps from starting goes on with its other steps, and then leaves with no outcome.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic
from typing import Any

from taskiter_runner.core.block import Member, Slice
from taskiter_runner.core.flight import Flight, XComs, stored_parts
from taskiter_runner.core.graph import RETURN_KEY, SKIPPED_WITH_ANY_PARENT, Graph
from taskiter_runner.core.outcome import Outcome, StepRow
from taskiter_runner.core.outcome_block import FAILED, SUCCESS
from taskiter_runner.engine import fan_out
from taskiter_runner.engine.admission import Admission
from taskiter_runner.engine.fan_out import Ending, FanOut
from taskiter_runner.engine.feed import Feed
from taskiter_runner.engine.item_outcomes import ItemOutcomes, Progress
from taskiter_runner.engine.stage import Queue, Stage
from taskiter_runner.engine.threads import FEW_THREADS, Threads
from taskiter_runner.inputs.calls import blame
from taskiter_runner.items.builder import Builder
from taskiter_runner.sdk.masking import ERROR_LENGTH, describe, masked

_LOOK_SECONDS, _LOOK_SECONDS_WITH_BATCHES = 0.05, 0.004

CallBack = Callable[[Outcome, str], None]
"""Runs a call's callbacks for the state that it ends in, and adds what they push to its outcome."""


class Flow:
    """
    The engine's `Work`. Any thread may call `record`, and one at a time `take_progress`.

    :param builder: The group's.
    :param stages: By number.
    :param admission: That of whole items. Its width is how many are in flight.
    """

    def __init__(
        self, graph: Graph, builder: Builder, stages: Sequence[Stage], admission: Admission, call_back: CallBack
    ) -> None:
        self._graph, self._stages, self._admission, self._call_back = graph, stages, admission, call_back
        self._labels, self._stop, self._try_number = builder.labels, builder.parent.stop, builder.parent.ti.try_number
        self._roots = [at for at, node in enumerate(graph.nodes) if not node.parents]
        self._all = range(len(graph.nodes))
        self._outcomes = ItemOutcomes(graph, builder, [stage.counts for stage in stages])
        self._first_stages = [stages[at].listing or stages[at] for at in self._all]
        self._batched = [stage for stage in stages if stage.gatherer is not None]
        self._room = deque([None] * admission.ceiling)
        """An entry for each item that may begin. Taking one needs no lock."""
        self._places = admission.ceiling
        """How many entries there are, taken or not."""
        self._stuck: dict[int, set[int]] = {}
        """By the index of an item in flight, its steps that will never end."""
        self._flights: dict[int, Flight] = {}
        self._changed: dict[int, Flight] = {}
        """Those that have progress to take."""
        self._callbacks = Threads(FEW_THREADS)
        self._calling: set[Future[None]] = set()
        self._wake_engine: Callable[[], object] = lambda: None

    def connect(self, feed: Feed, record: Callable[[Outcome], None]) -> None:
        """Before it starts: say where whole items come from, and where their outcomes go."""
        self._feed, self._record = feed, record

    # -- For the engine

    def start(self, wake: Callable[[], object]) -> None:
        self._wake_engine = wake
        self._feed.start(self._admit)

    def halt(self) -> None:
        self._feed.halt()
        self._callbacks.close(busy_too=False)

    @property
    def is_spent(self) -> bool:
        is_idle = self._has_no_more_items and len(self._room) == self._places and not self._calling
        return is_idle or bool(self._stop.cause)

    def look(self) -> float:
        self._resize()
        if self._room:  # Two threads that admit at once may each leave an item to the other.
            self._admit()
        for stage in self._batched:
            if stage.gatherer and stage.queue.slots.has_free_slot and not stage.queue.ready:
                batches = stage.gatherer.short_batches(monotonic(), can_more_come=self._can_more_come(stage))
                stage.queue.ready.extend(batches)
        return _LOOK_SECONDS_WITH_BATCHES if self._batched else _LOOK_SECONDS

    def record(self, outcome: Outcome) -> None:
        """For a call that has ended for good."""
        if outcome.has_followup:
            self._on_a_thread(self._call_back_and_go_on, outcome)
        else:  # The slot of a batch may be busy with more of it.
            self._go_on(outcome, None if outcome.slice.is_batch else self._stages[outcome.slice.step].queue)

    def leave(self, given: Slice) -> None:
        """For a call that will never start."""
        stage = self._stages[given.step]
        for member in given.members:
            if member.position is None:
                self._get_stuck(member.flight, stage.step.at)
            elif (ending := self._fan_in(stage, member, None)) is not None:
                row = self._row_of(stage, member, ending)
                self._end_step(member.flight, stage.step.at, row, ending.xcoms, ending.value, None)

    def before_own_retry(self, outcome: Outcome) -> None:
        if outcome.has_followup:
            self._on_a_thread(lambda each: self._call_back(each, "up_for_retry"), outcome)

    # -- For the recorder and the report

    def take_progress(self) -> list[Progress]:
        found = []
        for _ in range(len(self._changed)):
            with (flight := self._changed.popitem()[1]).lock:
                if flight.busy and (progress := self._outcomes.progress_of(flight)).steps:
                    found.append(progress)
        return found

    def items_at(self) -> list[int]:
        """Return how many are at each step."""
        busy = [at for flight in list(self._flights.values()) for at in list(flight.busy)]
        return [busy.count(at) for at in self._all]

    # -- Items

    @property
    def _has_no_more_items(self) -> bool:
        return self._admission.is_closed or self._feed.is_spent

    def _resize(self) -> None:
        """A template may have changed how many are to be in flight."""
        while self._places < self._admission.ceiling:
            self._places += 1
            self._room.append(None)
        with suppress(IndexError):
            while self._places > self._admission.ceiling:
                self._room.pop()
                self._places -= 1

    def _admit(self, here: Queue | None = None) -> None:
        """:param here: The queue from which the caller is about to take a call."""
        while self._room:
            try:
                self._room.pop()
            except IndexError:
                break
            if not self._begin_next(here):
                self._room.append(None)
                break
        if here is None or self._has_no_more_items:
            self._wake_engine()

    def _begin_next(self, here: Queue | None) -> bool:
        admission = self._admission
        if self._places > admission.ceiling <= len(self._flights):
            return False
        while not (admission.is_closed or admission.paused_by) and (item := self._feed.take()) is not None:
            if item.error is not None:
                self._end_item(Outcome(None, item, [None], {0: item.error}))
                continue
            flight, kept = Flight(self._graph, item, self._try_number, monotonic()), None
            if self._labels.are_own:
                flight.label = self._labels.of(item.arguments, None, None)
            if kept_steps := item.block.kept_steps:
                kept, kept_steps[item.positions.start] = kept_steps[item.positions.start], None
            if starts := flight.begin(self._roots, kept):
                self._flights[item.index] = flight
                self._launch(flight, starts, here)
                return True
            self._end_item(self._outcomes.outcome_of(flight))
        return False

    def _launch(self, flight: Flight, starts: list[int], here: Queue | None) -> None:
        for at in starts:
            (stage := self._first_stages[at]).call(flight, flight.busy[at])
            if stage.queue is not here or len(here.ready) > 1:
                self._announce(stage.queue, here)

    def _announce(self, queue: Queue, here: Queue | None) -> None:
        if len(queue.ready) > (queue is here) and queue.slots.has_free_slot:
            self._wake_engine()

    def _end_item(self, outcome: Outcome) -> None:
        if outcome.errors or (admission := self._admission).tolerated is not None or admission.stop_after:
            self._admission.count(outcome, self._admission)
        self._record(outcome)

    # -- Calls

    def _go_on(self, outcome: Outcome, here: Queue | None) -> None:
        given, try_number = outcome.slice, self._try_number
        stage, members = self._stages[given.step], given.members
        counts = stage.counts
        counts.calls += not stage.step.lists_input
        counts.seconds += outcome.microseconds / 1e6
        if stage.takes_much and not outcome.errors and outcome.task.slice is given:
            outcome.task.forget_arguments()
        if stage.is_plain and not outcome.has_particulars:  # A short cut to the same as below.
            member, text, held = members[0], outcome.values[0], outcome.held
            row = StepRow(counts.name, SUCCESS, try_number, member.after, outcome.attempts, outcome.microseconds)
            counts.success += 1
            return self._end_step(member.flight, given.step, row, text and {RETURN_KEY: text}, held and held[0], here)  # type: ignore[arg-type]
        for offset, member in enumerate(members):
            ending: Ending | None = stage.ending_of(outcome, offset)
            assert ending is not None
            if stage.step.lists_input:
                ending = self._fan_out(self._stages[stage.step.at], member, ending, here)
            elif member.position is not None:
                ending = self._fan_in(stage, member, ending)
            if ending is not None:
                row = self._row_of(stage, member, ending)
                self._end_step(member.flight, stage.step.at, row, ending.xcoms, ending.value, here)

    def _row_of(self, stage: Stage, member: Member, ending: Ending) -> StepRow:
        counts, error = stage.counts, ending.error
        row = StepRow(counts.name, ending.state, self._try_number, member.after, ending.attempts, ending.microseconds)
        row.owes_flush, row.assets = ending.owes_flush, ending.assets
        counts.success += ending.state == SUCCESS
        if ending.state == SUCCESS and stage.has_digest:
            row.digest = stage.builder.fingerprints.of_held(ending.value, member.flight.item.index)
        if ending.reason:
            row.error = masked(ending.reason, ERROR_LENGTH)
            if ending.state == SUCCESS:
                self._outcomes.log_tolerated(member.flight, row)
        if error is not None:
            if ending.position is not None:
                blame(error, f"It was value {ending.position} of the input of the step {counts.name}")
            row.error, member.flight.errors[stage.step.at] = describe(error), error
            counts.failed += 1
        return row

    def _end_step(
        self, flight: Flight, at: int, row: StepRow, xcoms: XComs | None, value: Any, here: Queue | None
    ) -> None:
        row.has_context = flight.has_context
        if flight.took:
            row.took = sum({flag for step, flag in flight.took if step == at})
        with flight.lock:
            starts = flight.end(at, row, xcoms, value)
            has_ended, is_stuck = not flight.busy, self._stuck and not starts and self._take_if_stuck(flight)
        if not has_ended:
            self._changed[flight.item.index] = flight
            return self._make_room(flight, None) if is_stuck else self._launch(flight, starts, here)
        self._end_item(self._outcomes.outcome_of(flight))
        self._make_room(flight, here)

    def _get_stuck(self, flight: Flight, at: int) -> None:
        with flight.lock:
            self._stuck.setdefault(flight.item.index, set()).add(at)
            is_stuck = self._take_if_stuck(flight)
        if is_stuck:
            self._make_room(flight, None)

    def _take_if_stuck(self, flight: Flight) -> bool:
        """Say, once, whether it has no step left that will end."""
        stuck = self._stuck.get(index := flight.item.index)
        return stuck is not None and stuck.issuperset(flight.running) and self._stuck.pop(index) is stuck

    def _make_room(self, flight: Flight, here: Queue | None) -> None:
        del self._flights[flight.item.index]
        if not self._begin_next(here):
            self._room.append(None)
            self._admit(here)

    def _fan_out(self, stage: Stage, member: Member, listed: Ending, here: Queue | None) -> Ending | None:
        """For an item whose input to a step has been listed. Return how the step ends, unless it has calls to make."""
        flight, at, block = member.flight, stage.step.at, listed.value
        earlier = flight.kept.parts.get(at, {}) if flight.kept else {}
        if listed.state == SUCCESS and stage.step.has_source and (error := fan_out.no_longer_given(earlier, block)):
            listed = Ending(FAILED, error=error)
        if listed.state != SUCCESS:
            return listed._replace(xcoms=stored_parts(earlier), value=None)
        block.fingerprints, now = stage.fingerprints_of(flight, block), monotonic()
        calls = FanOut(
            block, earlier, self._try_number, now, hands_on=stage.step.hands_on, has_source=stage.step.has_source
        )
        if not calls.left:
            return self._ending_of(stage, calls)
        to_run = calls.to_run()
        with flight.lock:
            flight.fan_outs[at] = calls
        self._changed[flight.item.index] = flight
        stage.call_each(flight, member.after, block, to_run, now)
        self._announce(stage.queue, here)
        return None

    def _fan_in(self, stage: Stage, member: Member, ending: Ending | None) -> Ending | None:
        """:param ending: None for a call that will never start."""
        flight, at = member.flight, stage.step.at
        with flight.lock:
            calls = flight.fan_outs[at]
            calls.leave() if ending is None else calls.add(member.position, ending)
            is_stuck = not calls.left and calls.is_unfinished(stage.builder.parent.policy.tolerated_failures)
            if has_ended := not (calls.left or is_stuck):
                del flight.fan_outs[at]
            else:
                self._changed[flight.item.index] = flight
        if is_stuck:
            self._get_stuck(flight, at)
        return self._ending_of(stage, calls) if has_ended else None

    def _ending_of(self, stage: Stage, calls: FanOut) -> Ending:
        children = [self._graph.nodes[child] for child in self._graph.nodes[stage.step.at].children]
        skipped = [child.task_id for child in children if child.rule in SKIPPED_WITH_ANY_PARENT]
        tolerated, is_stored = stage.builder.parent.policy.tolerated_failures, stage.step.at not in stage.step.in_memory
        return calls.ending(monotonic(), tolerated, skipped, stores_values=is_stored)

    def _can_more_come(self, stage: Stage) -> bool:
        at, flights = stage.step.at, list(self._flights.values())
        for flight in reversed(flights):
            if flight.is_yet_to_start(at) or (stage.listing and at in flight.busy and at not in flight.fan_outs):
                return True
        if self._has_no_more_items or self._room:
            return not self._has_no_more_items
        gathered = set[int]().union(*(each.gatherer.indexes() for each in self._batched if each.gatherer))
        return any(flight.item.index not in gathered for flight in flights)  # Such a one will make room.

    # -- Callbacks

    def _call_back_and_go_on(self, outcome: Outcome) -> None:
        self._call_back(outcome, outcome.state)
        if not self._stop.cause:
            self._go_on(outcome, None)

    def _on_a_thread(self, work: Callable[[Outcome], Any], outcome: Outcome) -> None:
        self._calling.add(job := self._callbacks.submit(work, outcome))
        job.add_done_callback(self._after_callbacks)

    def _after_callbacks(self, job: Future[None]) -> None:
        if error := job.exception():
            self._stop.set(error)
        self._calling.discard(job)
        self._wake_engine()
