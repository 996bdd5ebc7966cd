"""The parts of the engine that an `ItemPolicy` chooses. Those for batches are imported only by a task that has them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from taskiter_runner.core.extent import Extent
from taskiter_runner.core.item import Item
from taskiter_runner.core.outcome import Outcome
from taskiter_runner.engine.admission import Admission
from taskiter_runner.engine.attempt import Rules
from taskiter_runner.engine.cost import Cost, warn_of_uncounted_unit
from taskiter_runner.engine.processes.pool import Pool
from taskiter_runner.engine.processes.task import ProcessTask
from taskiter_runner.inputs.feed import Feed
from taskiter_runner.items.builder import Builder
from taskiter_runner.items.factory import TaskFactory
from taskiter_runner.items.task import IndexedTask
from taskiter_runner.storage.earlier import Earlier


def task_maker(factory: TaskFactory, pool: Pool | None) -> Callable[[Item], IndexedTask]:
    if pool is None:
        return factory.task_for
    if factory.builder.parent.policy.batch_size is None:
        return partial(ProcessTask, factory, pool)
    from taskiter_runner.engine.processes.batch import BatchProcessTask

    return partial(BatchProcessTask, factory, pool)


def counting(record: Callable[[Outcome], None], admission: Admission) -> Callable[[Outcome], None]:
    """Return what records an outcome, and tells an admission that weighs the failures against the others."""

    def count_and_record(outcome: Outcome) -> None:
        if outcome.state != "failed":
            admission.count_pass()
        record(outcome)

    return record if admission.tolerated is None else count_and_record


def cost_of(builder: Builder, admission: Admission) -> Callable[[Item], float] | None:
    policy = builder.parent.policy
    warn_of_uncounted_unit(policy)
    if policy.cost is None or admission.rate is None:
        return None
    return Cost(policy.cost, admission.rate, builder.partial_arguments).of


def fed(
    rules: Rules,
    items: Iterator[Item],
    extent: Extent,
    builder: Builder,
    earlier: Earlier,
    must_wait: Callable[[], bool],
    close: Callable[[], None],
) -> tuple[Rules, Feed]:
    """Return the feed, and the rules for what it gives: items, or batches of those whose outcomes are not kept."""
    policy = builder.parent.policy
    if policy.batch_size is None:
        return rules, Feed(items, rules.stop, must_wait, close)
    from taskiter_runner.engine.batch_attempt import BatchAttempt
    from taskiter_runner.engine.batch_feed import BatchFeed

    feed = BatchFeed(
        items,
        rules,
        must_wait,
        close,
        builder=builder,
        call_of=earlier.call_of,
        size=policy.batch_size,
        may_be_slow=not extent.is_known,
    )
    return replace(
        rules, kept_state=None, first_attempt=partial(BatchAttempt, splits=policy.split_failed_batches)
    ), feed
