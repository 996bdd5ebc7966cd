"""
One item on its way through the steps of a group: which may start, and what each has left. Plain logic. The rules:

- A step's row says after which runs of its parents it came, so that an outcome is never kept beside a newer parent's.
- A value that is handed on in memory is dropped when its last reader has ended.
- If a step has to run and such a value is missing, the step that gave it runs again first. That changes no row. If it
  now gives another value, and more than one step has come after the old, all after it run again, so that no results
  of two values are joined. If it gives none, the steps that need the value fail.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from taskiter_runner.core.block import Slice
from taskiter_runner.core.graph import PARTS_KEY, RETURN_KEY, RUN, SKIP_KEY, WAIT, Graph
from taskiter_runner.core.outcome import StepRow
from taskiter_runner.core.outcome_block import FAILED, SKIPPED, SUCCESS, UPSTREAM_FAILED

XComs = dict[str, str]
"""Encoded values by key."""
_FAILURES = (FAILED, UPSTREAM_FAILED)


class Part(NamedTuple):
    """A call of a step that iterates."""

    of_value: int
    fingerprint: int
    """That of its value and of its partial arguments from memory."""
    try_number: int
    owes_flush: bool = False
    xcoms: XComs | None = None
    """None for a skip."""
    assets: str | None = None
    has_finished: bool = True
    """If not, all that is known is that a source has given its value."""


def unfinished(parts: Mapping[int, Part]) -> dict[int, Part]:
    """Return them as calls that have to run again, whose values a source still owes."""
    return {position: part._replace(has_finished=False) for position, part in parts.items()}


def stored_parts(parts: Mapping[int, Part]) -> XComs | None:
    return {PARTS_KEY: json.dumps(parts, separators=(",", ":"))} if parts else None


class KeptSteps(NamedTuple):
    """What stands of an item's earlier tries, by the positions of steps."""

    rows: dict[int, StepRow]
    xcoms: dict[int, XComs]
    parts: dict[int, dict[int, Part]]


class Values(NamedTuple):
    """What a call in another process can ask of its item."""

    arguments: dict[str, Any]
    xcoms: list[XComs | None]
    held: dict[int, Any]


class Flight:
    """Whoever changes it holds its lock. The values that a running step takes don't change, and need none."""

    __slots__ = (
        "_graph", "_holds_all", "_nodes", "_outdated", "_ruled_out", "_try_number", "_waiting", "arguments", "began",
        "busy", "errors", "fan_outs", "has_context", "has_particulars", "held", "item", "kept", "label", "lock", "rows",
        "states", "took", "unsaved", "xcoms",
    )  # fmt: skip

    def __init__(self, graph: Graph, item: Slice, try_number: int, now: float) -> None:
        size = len(graph.nodes)
        self.item = item
        self.arguments = item.arguments
        self.label = item.label
        self.began = now
        self.lock = threading.Lock()
        self.states = [WAIT] * size
        self.rows: list[Any] = [None] * size
        self.xcoms: list[XComs | None] = [None] * size
        self.held: dict[int, Any] = {}
        self.errors: dict[int, BaseException] = {}
        self.busy: dict[int, int] = {}
        """The steps that have started, each with its row's ``after``. Once there is none, the item has ended."""
        self.fan_outs: dict[int, Any] = {}
        self.unsaved: list[int] = []
        self.kept: KeptSteps | None = None
        self.has_context = False
        """Whether a step has had one, and so may have used the item's index."""
        self.took: list[tuple[int, int]] | None = [] if item.block.took else None
        """In an incremental group, the steps that have read from their context, each with a flag for what."""
        self.has_particulars = False
        """Whether any step has done more than succeed at its first attempt in this try."""
        self._graph, self._nodes = graph, graph.nodes
        self._holds_all = False
        """Once a value has changed. Or two that change each time could have each other made again for ever."""
        self._outdated: frozenset[int] = frozenset()
        """The steps that are running with values that no longer stand."""
        self._try_number = try_number
        self._waiting: list[int] = []
        """Those of the busy ones that lack a value from memory."""
        self._ruled_out: frozenset[str] = frozenset()

    def begin(self, roots: list[int], kept: KeptSteps | None) -> list[int]:
        """Return the steps to start, as `end` does."""
        starts: list[int] = []
        if kept is not None:
            self.kept, self.has_particulars = kept, True
            for at, row in kept.rows.items():
                self.states[at], self.rows[at], self.xcoms[at] = row.state, row, (xcoms := kept.xcoms[at])
                if SKIP_KEY in xcoms:
                    self._note_choice(at, xcoms)
        for at in roots if kept is None else range(len(self.states)):
            self._consider(at, starts)
        return starts

    def end(self, at: int, row: StepRow, xcoms: XComs | None, value: Any) -> list[int]:
        starts: list[int] = []
        node = self._nodes[at]
        del self.busy[at]
        if at in self._outdated:
            self._outdated -= {at}
            self.errors.pop(at, None)
            self._consider(at, starts)
            return starts
        if self.states[at] == SUCCESS and row.state != SUCCESS:
            self._fail_readers(at, self.errors.pop(at, None), starts)
            return starts
        if self.states[at] == SUCCESS and self._differs(at, row, xcoms):
            self._take_back_from(at)
        if node.readers and row.state == SUCCESS:
            self.held[at] = value
        if (child := node.only_child) is not None and row.state == SUCCESS and self._is_plain(row, xcoms):
            self.states[at], self.rows[at], self.xcoms[at] = SUCCESS, row, xcoms  # A short cut to what `_settle` does.
            self.unsaved.append(at)
            self.busy[child] = row.try_number
            if node.needs:
                self._resume_readers(at, starts)
            starts.append(child)
        elif self.states[at] == SUCCESS == row.state:  # It has run only for its value.
            self._resume_readers(at, starts)
        else:
            self._settle(at, row, xcoms, starts)
        return starts

    @property
    def running(self) -> list[int]:
        """Those of the busy steps that don't wait for another."""
        return [at for at in self.busy if at not in self._waiting]

    def is_yet_to_start(self, at: int) -> bool:
        return at in self._waiting or not (self.states[at] or at in self.busy)

    def failed_step(self, ends: list[int]) -> int | None:
        """Return the step whose failure is the item's, if there is one."""
        states = self.states
        at = next((end for end in ends if states[end] in _FAILURES), None)
        while at is not None and states[at] != FAILED:
            at = next(parent for parent in self._nodes[at].parents if states[parent] in _FAILURES)
        return at

    def pushes(self, positions: Any, result: int | None = None) -> XComs:
        """Return the XComs of some steps, under the task's keys. Those of the result keep theirs, less its value."""
        pushes = {}
        for at in positions:
            if xcoms := self.xcoms[at]:
                for key, text in xcoms.items():
                    if at != result or key == SKIP_KEY:
                        pushes[self._nodes[at].key_prefix + key] = text
                    elif key != RETURN_KEY:
                        pushes[key] = text
        return pushes

    def _differs(self, at: int, row: StepRow, xcoms: XComs | None) -> bool:
        """Say whether what is kept may rest on another value than a step has now given."""
        if {**(xcoms or {}), PARTS_KEY: ""} != {**(self.xcoms[at] or {}), PARTS_KEY: ""}:
            return True
        return len(self._nodes[at].children) > 1 and not 0 != row.digest == self.rows[at].digest

    def _fail_readers(self, giver: int, error: BaseException | None, starts: list[int]) -> None:
        error = error or RuntimeError(
            f"the step {self._nodes[giver].name} had succeeded, and was skipped when it ran again for its value; "
            "to go on without that, run the whole item again with `taskiter rerun`"
        )
        for reader in self._nodes[giver].readers:
            if reader in self._waiting:
                self._waiting.remove(reader)
                after = self.busy.pop(reader)
                if self.states[reader] == SUCCESS:
                    self._fail_readers(reader, error, starts)
                else:
                    self.errors[reader] = error
                    parts = self.kept and self.kept.parts.get(reader)
                    row = StepRow(self._nodes[reader].name, FAILED, self._try_number, after, 1)
                    self._settle(reader, row, stored_parts(parts or {}), starts)

    def _take_back_from(self, first: int) -> None:
        self._holds_all = True
        for at in (first, *self._graph.after(first)):
            if at in self._waiting:
                self._waiting.remove(at)
                del self.busy[at]
            self._outdated |= {at} & self.busy.keys()
            self.states[at], self.rows[at] = WAIT, None
            self.errors.pop(at, None)
            self.unsaved.append(at)
            if self.kept and at in self.kept.parts:
                self.kept.parts[at] = unfinished(self.kept.parts[at])
        for at, state in () if self._outdated else enumerate(self.states):  # Those may yet ask for their old values.
            if state == WAIT:
                self.xcoms[at] = None
                self.held.pop(at, None)
        self._ruled_out = frozenset()
        for at, xcoms in enumerate(self.xcoms):
            if self.states[at] and xcoms and SKIP_KEY in xcoms:
                self._note_choice(at, xcoms)

    def _is_plain(self, row: StepRow, xcoms: XComs | None) -> bool:
        has_more = row.attempts != 1 or row.owes_flush or row.assets or (xcoms and SKIP_KEY in xcoms)
        return not (has_more or self.kept or self._waiting or self._ruled_out)

    def _consider(self, at: int, starts: list[int]) -> None:
        node = self._nodes[at]
        if self.states[at] or at in self.busy or (verdict := node.verdict(self.states)) == WAIT:
            return
        after, rows = 0, self.rows
        for parent in node.parents:
            after += rows[parent].stamp if rows[parent] else 0
        if verdict == RUN and node.task_id not in self._ruled_out:
            self._start(at, after, starts)
        else:
            state = SKIPPED if node.task_id in self._ruled_out else verdict
            self._settle(at, StepRow(node.name, state, self._try_number, after), None, starts)

    def _start(self, at: int, after: int, starts: list[int]) -> None:
        self.busy[at] = after
        if not (self._nodes[at].needs and (missing := self._missing(at))):
            return starts.append(at)
        self._waiting.append(at)
        for giver in missing:
            if giver not in self.busy:
                self._start(giver, self.rows[giver].after, starts)

    def _missing(self, at: int) -> list[int]:
        return [giver for giver in self._nodes[at].needs if giver not in self.held and self.states[giver] == SUCCESS]

    def _note_choice(self, at: int, xcoms: XComs) -> None:
        choice = json.loads(xcoms[SKIP_KEY])
        self._ruled_out |= {*choice.get("skipped", ())}
        if "followed" in choice:
            children = {self._nodes[child].task_id for child in self._nodes[at].children}
            self._ruled_out |= children.difference(choice["followed"])

    def _settle(self, at: int, row: StepRow, xcoms: XComs | None, starts: list[int]) -> None:
        self.states[at], self.rows[at], self.xcoms[at] = row.state, row, xcoms
        self.unsaved.append(at)
        if row.state != SUCCESS or row.attempts != 1 or row.owes_flush or row.assets:
            self.has_particulars = True
        if row.state != SUCCESS:
            self.held.pop(at, None)
        if xcoms and SKIP_KEY in xcoms:
            self._note_choice(at, xcoms)
        if self._waiting or self.held:
            self._resume_readers(at, starts)
        for child in self._nodes[at].children:
            self._consider(child, starts)

    def _resume_readers(self, at: int, starts: list[int]) -> None:
        """For a step that has ended: go on with those that waited for its value, and drop the values that none will."""
        nodes, states, busy = self._nodes, self.states, self.busy
        for reader in nodes[at].readers:
            if reader in self._waiting and not self._missing(reader):
                self._waiting.remove(reader)
                starts.append(reader)
        for giver in () if self._holds_all else (at, *nodes[at].needs):
            if giver in self.held and all(states[each] and each not in busy for each in nodes[giver].readers):
                del self.held[giver]
