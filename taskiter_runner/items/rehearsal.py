"""Preparing indexed tasks that never run: for the fingerprints of their items, or for a callback that is still owed."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence

from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner.core import fingerprint
from taskiter_runner.core.ambient import turns
from taskiter_runner.core.block import Block, Slice
from taskiter_runner.core.current import CURRENT
from taskiter_runner.core.policy import seconds
from taskiter_runner.core.stop import Stopped
from taskiter_runner.items.factory import TaskFactory
from taskiter_runner.items.task import IndexedTask


class Rehearsal:
    """
    For one thread.

    Templates count as they render, but a batch's own rendering would depend on who else is in it. So its partial
    arguments are rendered once, for a batch of no items. Only an item that needs it is rendered as a batch of one.

    :param has_rendered: Says whether the item of a stored row could be rendered without its resources.
    """

    def __init__(self, factory: TaskFactory, has_rendered: Callable[[int | None], bool]) -> None:
        self._has_rendered = has_rendered
        self._factory = factory
        self._builder = factory.builder
        self._policy = factory.builder.parent.policy
        self._retries_left = self._policy.retries
        self._of_partials: dict[tuple[str, ...], int] = {}
        """By the names of an item's arguments."""

    def complete_fingerprints(self, block: Block, candidates: Sequence[int]) -> None:
        """Make those final of the items that may be kept, and of all in batches. Any other does that as it runs."""
        if self._policy.batch_size is None:
            for at in candidates:
                if (given := block.single(at)).error is None and self._factory.call_for(given) is None:
                    self._rehearse(given, block, at)
        elif self._builder.has_templates or any(block.literals):
            for at in range(len(block)):
                if (given := block.single(at)).error is None:
                    self._complete_for_batch(given, at)

    def prepared(self, given: Slice) -> IndexedTask:
        """Return its task, which for items without their input has only a stand-in for an operator."""
        task, variables = self._factory.task_for(given), contextvars.copy_context()
        variables.run(CURRENT.set, task)
        try:
            if given.error is None:
                variables.run(task.prepare)
        finally:
            turns.leave(task)
        return task

    def _complete_for_batch(self, given: Slice, at: int) -> None:
        builder, block = self._builder, given.block
        has_own_template = bool(given.literals) and builder.has_template(given)
        if not (has_own_template or builder.has_templates):
            return
        if not has_own_template and (shape := tuple(given.arguments)) not in self._of_partials:
            self._of_partials[shape] = self._of_lists(given, 0, Block([0]), 0)
        if not has_own_template and (shared := self._of_partials[shape]):
            block.fingerprints[at] = builder.fingerprints.of(given.arguments, given.index, [shared])
            return
        block.fingerprints[at] = self._of_lists(given, 1, block, at)
        if has_own_template and block.render_errors and block.render_errors[at]:
            block.put("runs_alone", at, True)

    def _of_lists(self, given: Slice, count: int, block: Block, at: int) -> int:
        """Return the fingerprint of a single item that has each of these arguments so many times, in a list."""
        arguments = {name: [value] * count for name, value in given.arguments.items()}
        alone = Block([given.index if count else 0], [arguments], [given.literals if count else ()])
        self._builder.fingerprints.take(alone)
        return alone.fingerprints[0] if self._rehearse(alone.single(0), block, at) else fingerprint.NONE

    def _rehearse(self, given: Slice, block: Block, at: int) -> bool:
        """Say whether it could be rendered. If not, the error is noted for an item, whose call will raise it again."""
        while True:
            try:
                (task := self.prepared(given)).release()
                if task.render_error and block.stored_rows and self._has_rendered(block.stored_rows[at]):
                    raise task.render_error
            except Stopped:
                raise
            except AirflowSkipException:
                return False
            except BaseException as error:
                if not (self._retries_left and block.stored_rows):
                    block.put("render_errors", at, error)
                    return False
                self._retries_left -= 1  # They are not renewed until one renders, or an outage would take them all.
                self._builder.parent.stop.sleep(min(1.0, seconds(self._policy.retry_delay)))
            else:
                self._retries_left = self._policy.retries
                return True
