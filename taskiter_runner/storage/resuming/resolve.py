"""
The one function that decides which items keep their stored outcome, and which run. Plain logic.

A try asks it about each block of its input, and the plan of a rerun about the task's records. The rules:

- An outcome is kept if it still counts, and the item's fingerprint is that of its row. An item that has none is never
  kept, unless it was made from that very row because its source no longer gives it.
- A failure is kept only if a rerun or a finished try holds it.
- What a batch's call has pushed, and its callback, are in one item's row. Its items are kept together or not at all.
- An error that is not the item's own never replaces a stored success. Such an item is in doubt: it neither runs nor is
  kept, its row stays for the next try, and this try fails.
- An item of a group that has to run keeps each step that succeeded or skipped with the same fingerprint, and after the
  very runs of its parents that are kept. It keeps none if a step that cleans up may have run after one that is
  left, as a later step's row shows or a try that was cut off may hide. If the item has moved, a step that may have
  used its index runs again.
"""

from __future__ import annotations

import json
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from taskiter_runner.core import fingerprint
from taskiter_runner.core.block import Block, Slice
from taskiter_runner.core.errors import with_causes
from taskiter_runner.core.flight import KeptSteps, Part, XComs, unfinished
from taskiter_runner.core.graph import PARTS_KEY, RETURN_KEY, Graph, split_key
from taskiter_runner.core.outcome import StepRow
from taskiter_runner.core.outcome_block import FAILED, SKIPPED, SUCCESS, UNFINISHED, WITHDRAWN, OutcomeBlock
from taskiter_runner.storage.resuming.stored import Call, Losses, StoredOutcomes


class Resolution(NamedTuple):
    kept: Block
    to_run: Block
    in_doubt: Block


class Resolver:
    """
    For one thread. Blocks must have their ``stored_rows``, and the final fingerprints of their `candidates`.

    :param is_batched: Whether this try has batches, without which the items of a call can't be kept together.
    :param lookup_errors: Those that mean that an item's input could not be read, and not that it is bad.
    """

    def __init__(
        self, stored: StoredOutcomes, *, is_batched: bool, lookup_errors: tuple[type[BaseException], ...] = ()
    ) -> None:
        self._stored = stored
        self._is_batched = is_batched
        self._lookup_errors = lookup_errors
        self._waiting: dict[Call, list[Block]] = {}
        """The items that would be kept, of the calls whose other items are yet to come."""
        self._broken: set[Call] = set()

    def candidates(self, block: Block) -> list[int]:
        """Return the positions of the items whose rows would be kept, given the right fingerprint."""
        states, tries, held = self._stored.states, self._stored.tries, self._stored.holds_failures_up_to
        return [
            position
            for position, row in enumerate(block.stored_rows)
            if row is not None and states[row] and (states[row] != FAILED or tries[row] <= held)
        ]

    def resolve(self, block: Block) -> Resolution:
        """An item may be held back, and be part of a later resolution or of the `rest`."""
        then, now, rows, is_restored = (
            self._stored.fingerprints,
            block.fingerprints,
            block.stored_rows,
            block.is_restored,
        )
        kept = [
            at
            for at in self.candidates(block)
            if then[rows[at]] == now[at] != fingerprint.NONE or (is_restored and is_restored[at])  # type: ignore[index]
        ]
        if self._stored.has_calls:
            return self._by_whole_calls(block, set(kept))
        if len(kept) == len(block):
            return Resolution(block, Block([]), Block([]))
        return self._with_doubts(block.take(kept), block.take(sorted(set(range(len(block))).difference(kept))))

    def rest(self) -> Resolution:
        """At the end of the input: the items of the calls from which one has left."""
        return self._with_doubts(Block([]), Block.joined([item for items in self._waiting.values() for item in items]))

    def _by_whole_calls(self, block: Block, would_be_kept: set[int]) -> Resolution:
        kept: list[Block] = []
        to_run: list[Block] = []
        for position, row in enumerate(block.stored_rows):
            item, call = block.cut(position, position + 1), None if row is None else self._stored.call_of(row)
            if call is None:
                (kept if position in would_be_kept else to_run).append(item)
            elif position not in would_be_kept or call in self._broken or not self._is_batched:
                self._broken.add(call)
                to_run += [*self._waiting.pop(call, ()), item]
            else:
                self._waiting.setdefault(call, []).append(item)
                kept += self._waiting.pop(call) if len(self._waiting[call]) == call.size else ()
        return self._with_doubts(Block.joined(kept), Block.joined(to_run))

    def _with_doubts(self, kept: Block, others: Block) -> Resolution:
        positions = range(len(others) if others.errors or others.render_errors else 0)
        if not (in_doubt := [at for at in positions if self._is_in_doubt(others, at)]):
            return Resolution(kept, others, Block([]))
        return Resolution(kept, others.take(sorted(set(positions).difference(in_doubt))), others.take(in_doubt))

    def _is_in_doubt(self, block: Block, at: int) -> bool:
        stored, row, error = self._stored, block.stored_rows[at], block.errors[at] if block.errors else None
        if block.is_restored and block.is_restored[at]:
            return error is not None and row is not None and stored.is_owed_through_no_fault(row)
        if error is not None:
            if not any(isinstance(each, self._lookup_errors) for each in with_causes(error)):
                return False
            # Without its arguments it has no key either.
            return stored.has_keys and block.indexes[at] in self._done_at if row is None else stored.is_done(row)
        if row is None or not (block.render_errors and block.render_errors[at]):
            return False
        # With the same arguments, the same templates have rendered before.
        return stored.is_done(row) and stored.of_arguments(row) == block.of_arguments[at] != fingerprint.NONE

    @cached_property
    def _done_at(self) -> set[int]:
        return {item.index for item in self._stored.items() if item.is_done}


def kept_steps(graph: Graph, rows: OutcomeBlock, item: Slice, losses: Losses, *, is_retry: bool) -> KeptSteps:
    """
    :param rows: The item's, as `StoredOutcomes.rows_with_steps` names them, with their values and pushes.
    :param is_retry: Whether Airflow has begun this try by itself, and not after a clear.
    """

    def is_safe(each: StepRow | Part) -> bool:
        return not losses.cover(each.try_number, owes_flush=each.owes_flush)

    latest, kept = _latest_of_steps(graph, rows, item), KeptSteps({}, {}, {})
    # A try that was cut off has not said that its resources are flushed, and may have gone on beyond its last row.
    may_have_gone_on = max(losses.unflushed, default=0) >= (rows.tries[-1] or 0) + (rows.states[-1] == FAILED)
    ended = {at: row for at, (row, *_) in latest.items() if row.state not in (UNFINISHED, WITHDRAWN)}
    done = {at for at, row in ended.items() if row.state in (SUCCESS, SKIPPED) and is_safe(row)}
    earlier = {at: row for at, (row, *_) in latest.items() if not row.try_number}
    if rows.states[-1] != WITHDRAWN and _may_be_undone(graph, ended, done, earlier, may_have_gone_on=may_have_gone_on):
        return KeptSteps({}, {}, {at: unfinished(parts) for at, (*_, parts) in latest.items() if is_retry})
    for at, (row, xcoms, parts) in sorted(latest.items()):
        parents = [kept.rows.get(parent) for parent in graph.nodes[at].parents]
        if None in parents or row.after != sum(parent.stamp for parent in filter(None, parents)):
            continue
        kept.parts[at] = {
            position: part._replace(has_finished=part.has_finished and is_safe(part))
            for position, part in parts.items()
            if part.has_finished or is_retry
        }
        if at in done:
            kept.rows[at], kept.xcoms[at] = replace(row, owes_flush=False), xcoms
    return kept


def _latest_of_steps(
    graph: Graph, rows: OutcomeBlock, item: Slice
) -> dict[int, tuple[StepRow, XComs, dict[int, Part]]]:
    positions = {node.name: at for at, node in enumerate(graph.nodes)}
    latest: dict[int, tuple[StepRow, XComs, dict[int, Part]]] = {}
    item_fingerprint = item.block.fingerprints[item.positions.start]
    for number, found in enumerate(rows.all_fingerprints()):
        if not found == item_fingerprint != fingerprint.NONE:
            latest = {}
            continue
        xcoms = _by_step(graph, rows, number)
        for row in (each for each in rows.filled(rows.steps)[number] or () if each.name in positions):
            own, before = xcoms.get(row.name, {}), latest.get(at := positions[row.name])
            parts = before[2] if before and before[0].after == row.after and row.state == UNFINISHED else {}
            parts |= {int(each): Part(*part) for each, part in json.loads(own.get(PARTS_KEY, "{}")).items()}
            if row.has_context and (rows.indexes[number] != item.index or rows.filled(rows.ran_at)[number] is not None):
                row = replace(row, state=WITHDRAWN)
            latest[at] = row, own, {} if row.state == WITHDRAWN else parts
    return latest


def _may_be_undone(
    graph: Graph, ended: dict[int, StepRow], done: set[int], earlier: dict[int, StepRow], *, may_have_gone_on: bool
) -> bool:
    """
    Say whether a step that cleans up may have run after one that has to run again.

    :param earlier: The steps of an earlier Dag run.
    """
    left = [at for at in range(len(graph.nodes)) if at not in done]
    standing = done.difference(*map(graph.after, left))

    def may_have_run(later: int, after: int) -> bool:
        node, has_failed = graph.nodes[later], after in ended and ended[after].state == FAILED
        # In an earlier run all have, and after a kill any may have. Then only one counts that looks like a clean-up.
        may_clean_up = node.only_follows or not standing.isdisjoint(node.parents)
        if later in earlier:
            return bool(earlier[later].attempts) and may_clean_up
        if later in ended and ended[later].attempts:
            return True
        is_due = later not in ended and has_failed and node.may_follow_a_failure
        return is_due or (may_have_gone_on and may_clean_up)

    return any(may_have_run(later, at) for at in left for later in graph.after(at))


def _by_step(graph: Graph, rows: OutcomeBlock, at: int) -> dict[str, XComs]:
    result = "" if graph.result is None else graph.nodes[graph.result].name
    value, pushed = rows.filled(rows.values)[at], rows.filled(rows.pushes)[at]
    xcoms: dict[str, XComs] = {} if value is None else {result: {RETURN_KEY: value}}
    for stored_key, text in (pushed or {}).items():
        step, key = split_key(stored_key)
        xcoms.setdefault(step or result, {})[key] = text
    return xcoms
