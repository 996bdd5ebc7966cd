"""One step of a group while it runs: making an item's calls of it, and queueing them for a lane."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from taskiter_runner.core.block import Block, Member, Slice
from taskiter_runner.core.flight import Flight
from taskiter_runner.core.graph import RETURN_KEY
from taskiter_runner.core.outcome import Outcome, StepCounts
from taskiter_runner.core.outcome_block import FAILED, SKIPPED, SUCCESS
from taskiter_runner.core.stop import Stop
from taskiter_runner.engine.admission import Admission
from taskiter_runner.engine.fan_out import Ending
from taskiter_runner.engine.gathering import Gatherer
from taskiter_runner.inputs.step_values import StepValue, filler, leaves_in
from taskiter_runner.items.builder import Builder
from taskiter_runner.sdk import assets


class Queue:
    """The calls that wait for one lane. Any thread may use it."""

    def __init__(self, slots: Admission, stop: Stop) -> None:
        self.slots = slots
        self.ready: deque[Slice] = deque()
        self._stop = stop

    def take(self) -> Slice | None:
        try:
            return self.ready.popleft() if self.ready and not self._stop.cause else None
        except IndexError:
            return None


class Stage:
    """
    Any thread may use it.

    :param number: That of its slices. For a step it is its position, and those that list a step's input come after.
    :param goes_first: Whether its calls go before those that wait, as the lane also has earlier steps'.
    """

    listing: Stage | None = None
    """If the step iterates, what gives an item's input to it."""

    def __init__(
        self, number: int, builder: Builder, queue: Queue, counts: StepCounts, gatherer: Gatherer, *, goes_first: bool
    ) -> None:
        assert builder.step is not None
        self.number = number
        self.builder = builder
        self.step = builder.step
        self.queue = queue
        self.counts = counts
        size = builder.parent.policy.batch_size
        self.gatherer = None if size is None else gatherer
        self._put: Callable[[Slice], None] = queue.ready.appendleft if goes_first else queue.ready.append
        givers = {each.step for each in leaves_in(self.step.taken) if isinstance(each, StepValue)}
        self._from_memory = sorted(givers & self.step.in_memory)
        self._late = {name: value for name, value in self.step.taken.items() if name in self.step.late}
        self._early = [(name, filler(value)) for name, value in self.step.taken.items() if name not in self.step.late]
        self._declared = None if self.step.lists_input else assets.declared_by(self.step.outlets)
        node = self.step.graph.nodes[self.step.at]
        self.has_digest = bool(node.readers) and len(node.children) > 1
        self.is_plain = not (size or self.step.iterates or self.step.lists_input or self._declared or self.has_digest)
        """Whether each call is one item's whole step, and adds nothing to what that says."""
        self.takes_much = self.step.iterates or self.step.lists_input or bool(self.step.graph.nodes[self.step.at].needs)
        """Whether its arguments may be values in memory."""

    def call(self, flight: Flight, after: int) -> None:
        """Queue the one call that an item makes."""
        arguments, error = self._arguments_for(flight)
        item, members = flight.item, (Member(flight, self.number, after),)
        if self.gatherer is None:
            of_item = item.block, item.positions, item.index
            self._put(
                Slice(
                    *of_item,
                    arguments,
                    self.step.late,
                    error,
                    item.key,
                    flight.label,
                    False,
                    None,
                    self.number,
                    members,
                )
            )
        else:
            block = Block([item.index], [arguments], [()], [error] if error else [], members=[*members])
            self.queue.ready.extend(self.gatherer.add(block, monotonic()))

    def call_each(self, flight: Flight, after: int, listed: Block, positions: Iterable[int], now: float) -> None:
        """Queue the calls of an item for some of the values in its input."""
        common, error = self._arguments_for(flight)
        block, item = listed.take(list(positions)), flight.item
        members = [
            Member(flight, self.number, after, *each) for each in zip(block.indexes, block.fingerprints, strict=True)
        ]
        errors: list[BaseException | None] = [error] * len(block) if error else block.errors
        if self.gatherer is None:
            for own, literals, own_error, member in zip(
                block.arguments, block.literals, block.filled(errors), members, strict=True
            ):
                literals = [*literals, *self.step.late]
                given = Slice(
                    item.block, item.positions, item.index, common | own, literals, own_error, item.key, flight.label
                )
                given.step, given.members = self.number, [member]
                self.queue.ready.append(given)
        else:
            kind = (self.builder.fingerprints.of_held(common, item.index) or -item.index - 1) if common else None
            block = Block([item.index] * len(block), block.arguments, block.literals, errors, members=members)
            block.common = [common] * len(block)
            self.queue.ready.extend(self.gatherer.add(block, now, kind))

    def fingerprints_of(self, flight: Flight, listed: Block) -> list[int]:
        """Return those of an item's calls. A partial argument from memory may be another in each try."""
        if not self._from_memory:
            return listed.of_arguments
        common = self.builder.fingerprints.of_held([flight.held.get(at) for at in self._from_memory], flight.item.index)
        return [own and common and own ^ common for own in listed.of_arguments]

    def ending_of(self, outcome: Outcome, offset: int) -> Ending:
        """Return how a call has ended for one of its items."""
        attempts, microseconds = outcome.attempts, outcome.microseconds
        if outcome.errors and offset in outcome.errors:
            pushed = None if outcome.slice.is_batch else dict(outcome.task.xcoms)
            return Ending(FAILED, pushed, None, outcome.errors[offset], attempts, microseconds)
        xcoms = {} if (text := outcome.values[offset]) is None else {RETURN_KEY: text}
        if outcome.pushed or outcome.outputs:
            xcoms |= (outcome.pushed or {}) | (outcome.outputs or {}).get(offset, {})
        if outcome.skips and offset in outcome.skips:
            reason = outcome.skips[offset]
            return Ending(SKIPPED, xcoms, None, None, attempts, microseconds, outcome.is_unflushed, reason=reason)
        value, emitted = outcome.held and outcome.held[offset], outcome.assets or self._declared
        return Ending(SUCCESS, xcoms, value, None, attempts, microseconds, outcome.is_unflushed, emitted)

    def _arguments_for(self, flight: Flight) -> tuple[dict[str, Any], Exception | None]:
        arguments = self._late.copy()
        try:
            for name, value_in in self._early:
                arguments[name] = value_in(flight)
        except Exception as error:
            return arguments, error
        return arguments, None
