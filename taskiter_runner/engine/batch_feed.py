"""Putting the items that have yet to run into batches, on the thread that reads them."""

from __future__ import annotations

import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from taskiter_runner.core import fingerprint
from taskiter_runner.core.current import CURRENT
from taskiter_runner.core.item import Item
from taskiter_runner.core.outcome import Outcome
from taskiter_runner.engine.attempt import Rules
from taskiter_runner.inputs.feed import Feed
from taskiter_runner.items.batch import Batch, Member
from taskiter_runner.items.batch_members import MemberFingerprints
from taskiter_runner.items.builder import Builder
from taskiter_runner.storage.earlier import Call

LONGEST_WAIT = 1.0
"""So many seconds an item of a source waits for others. After that, a free slot takes the batch as it is."""


class Gathering:
    """The members that are in no batch yet. It reads no clock. One thread adds, one looks, and any may take."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.members: deque[Member] = deque()
        self._cutting = threading.Lock()
        self._first: Member | None = None
        self._first_seen_at = 0.0
        self._overdue: Member | None = None

    def cut(self, *, at_least: int = 1) -> Batch | None:
        with self._cutting:
            return self._cut() if len(self.members) >= at_least else None

    def look(self, now: float) -> bool:
        """Say whether a batch is overdue. The wait of its first member counts from the look that first finds it."""
        with self._cutting:
            first = self.members[0] if self.members else None
            if first is not self._first:
                self._first, self._first_seen_at = first, now
            self._overdue = first if now - self._first_seen_at >= LONGEST_WAIT else None
            return self._overdue is not None

    def cut_if_overdue(self) -> Batch | None:
        with self._cutting:
            return self._cut() if self.members and self.members[0] is self._overdue else None

    def _cut(self) -> Batch:
        """A batch ends early at an item with other argument names, or whose values come from elsewhere."""
        waiting, members = self.members, []
        names, literals = waiting[0].item.arguments.keys(), waiting[0].item.literals
        for _ in range(min(self.size, len(waiting))):
            if (item := waiting[0].item).arguments.keys() != names or item.literals != literals:
                break
            members.append(waiting.popleft())
        return Batch.of(members)


class Reunion:
    """Holds back the kept outcomes of an earlier call until all its items have come with one. For one thread."""

    def __init__(self, call_of: Callable[[Item], Call | None]) -> None:
        self._call_of = call_of
        self._waiting: dict[Call, list[Outcome]] = {}
        self._broken: set[Call] = set()

    def add(self, member: Member, kept: Outcome | None) -> tuple[Sequence[Outcome], Sequence[Member]]:
        """Return the outcomes that now stand, and the members that have to run."""
        if (call := self._call_of(member.item)) is None:
            return ((kept,), ()) if kept else ((), (member,))
        if kept is None or call in self._broken:
            self._broken.add(call)
            return (), [*(each.task for each in self._waiting.pop(call, ())), member]
        (waiting := self._waiting.setdefault(call, [])).append(kept)
        return (self._waiting.pop(call) if len(waiting) == call.size else ()), ()

    def rest(self) -> list[Member]:
        """At the end of the input: those of the calls from which an item has left."""
        return [each.task for waiting in self._waiting.values() for each in waiting]


class BatchFeed(Feed):
    """
    A feed of batches. It records the items whose outcomes are kept, which so take no room in one.

    :param may_be_slow: Whether the items come from a source, and so may be long in coming.
    """

    def __init__(
        self,
        items: Iterator[Item],
        rules: Rules,
        must_wait: Callable[[], bool],
        close: Callable[[], None],
        *,
        builder: Builder,
        call_of: Callable[[Item], Call | None] = lambda item: None,
        size: int,
        may_be_slow: bool,
    ) -> None:
        self.weight = size
        super().__init__(self._batches(items), rules.stop, must_wait, close)
        self._rules = rules
        self._builder = builder
        self._reunion = Reunion(call_of)
        self._gathering = Gathering(size)
        self._may_be_slow = may_be_slow

    def start(self, wake: Callable[[], object]) -> None:
        super().start(wake)
        if self._may_be_slow:
            self._stop.thread("batches", lambda: self._watch(wake))

    def take(self) -> Item | None:
        if (batch := super().take()) is not None or self.is_spent:
            return batch
        return self._gathering.cut_if_overdue()

    def _watch(self, wake: Callable[[], object]) -> None:
        while not self.is_spent:
            if self._gathering.look(time.monotonic()):
                wake()
            time.sleep(0.05)

    def _batches(self, items: Iterator[Item]) -> Iterator[Item]:
        try:
            yield from self._full_batches(items)
        except Exception:  # What has been read still runs, as it would without batches.
            yield from iter(self._gathering.cut, None)
            raise
        yield from iter(self._gathering.cut, None)

    def _full_batches(self, items: Iterator[Item]) -> Iterator[Item]:
        rules, labels = self._rules, self._builder.labels
        fingerprint_of, gathering, stop = MemberFingerprints(self._builder).of, self._gathering, self._stop
        waiting, size, kept = gathering.members, gathering.size, 0
        for item in items:
            own = fingerprint_of(item) if item.error is None else None
            member = Member(item, item.index, fingerprint.NONE if own is None else own, labels)
            if own is None and item.earlier is None:
                yield Batch.of([member])
            elif rules.kept_state:
                standing, to_run = self._reunion.add(member, rules.kept_outcome(item, member))
                if not self._link_owed_callback(standing):
                    to_run = [each.task for each in standing]
                    standing = ()
                for outcome in standing:
                    rules.record(outcome)
                    if (kept := kept + 1) % 256 == 0:
                        self._let_the_rest_catch_up()
                yield from self._gathered(to_run)
            else:
                waiting.append(member)
                if len(waiting) >= size and (batch := gathering.cut(at_least=size)):
                    yield batch
            if stop.cause or self.is_halted:
                return
        yield from self._gathered(self._reunion.rest())

    def _link_owed_callback(self, kept: Sequence[Outcome]) -> bool:
        """If an earlier try did not reach their call's callback, make the call's task for that. False if that fails."""
        rules = self._rules
        if (holder := next((each for each in kept if rules.owes_callback(each.task.item)), None)) is None:
            return True
        without_input = [each.task for each in kept if each.task.item.error is not None]
        task = rules.task_for(Batch.of(without_input[:1] or [each.task for each in kept]))
        (variables := contextvars.copy_context()).run(CURRENT.set, task)
        try:
            if not without_input:
                variables.run(task.prepare)
        except Exception:
            return False
        variables.run(task.end, holder.state)
        holder.task = holder.task.with_call(task, has_followup=task.has_followup)
        return True

    def _gathered(self, members: Sequence[Member]) -> Iterator[Item]:
        gathering = self._gathering
        for member in members:
            if member.item.error is not None:
                yield Batch.of([member])
                continue
            gathering.members.append(member)
            if len(gathering.members) >= gathering.size and (batch := gathering.cut(at_least=gathering.size)):
                yield batch
