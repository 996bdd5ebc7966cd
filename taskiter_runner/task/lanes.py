"""Setting up the engine for one try: each step's width and rules, the lanes that they run in, and a group's flow."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from taskiter_runner.core.graph import RETURN_KEY
from taskiter_runner.core.outcome import Outcome, StepCounts
from taskiter_runner.core.outcome_block import SKIPPED, SUCCESS, OutcomeBlock
from taskiter_runner.core.policy import Rate, parse_rate, seconds
from taskiter_runner.engine.admission import Admission
from taskiter_runner.engine.attempt import Rules
from taskiter_runner.engine.cost import Cost, warn_of_uncounted_unit
from taskiter_runner.engine.feed import Feed
from taskiter_runner.engine.flow import Flow
from taskiter_runner.engine.loop import Lane, Work
from taskiter_runner.engine.processes.pool import Pool
from taskiter_runner.engine.processes.task import ProcessTask
from taskiter_runner.engine.retries import OwnRetries, Retries
from taskiter_runner.engine.running import Running
from taskiter_runner.engine.stage import Queue, Stage
from taskiter_runner.items.factory import TaskFactory
from taskiter_runner.items.parent import Parent
from taskiter_runner.items.recipe import Step
from taskiter_runner.task import followups
from taskiter_runner.task.cpus import usable_cpus
from taskiter_runner.task.job import Job
from taskiter_runner.task.steps import Steps

_MOST_IN_FLIGHT = 100_000


def width_of(job: Job) -> int:
    """Return how many calls of a task run at once, or how many items of a group are in flight."""
    if own := _own_width(job, job):
        return own
    limited = [step for step in job.steps if _own_width(job, step) or step.policy.batch_size]
    to_fill = sum((_own_width(job, step) or usable_cpus()) * (step.policy.batch_size or 1) for step in limited)
    return min(to_fill + usable_cpus() * (len(job.steps) - len(limited)), _MOST_IN_FLIGHT) if limited else usable_cpus()


def rate_of(job: Job, step: Parent) -> Rate | None:
    rate = parse_rate(step.policy.rate_limit) if step.policy.rate_limit else None
    return rate and rate.share(job.share.across if job.share else 1)


class Lanes:
    """
    A task has one lane, which takes its slices straight from the feed.

    In a group, a step with a limit of its own has one, and so threads of its own for what it keeps on them. The others
    share one, or two if some are async, in which a thread goes from one step of an item on to the next.

    :param admission: That of whole items.
    """

    def __init__(self, job: Job, steps: Steps, admission: Admission) -> None:
        self.flow: Flow | None = None
        self._job, self._steps, self._admission = job, steps, admission
        self._admissions = [admission]
        self._stages: list[Stage] = []
        self._lanes: dict[object, Lane] = {}
        if steps.graph is not None:
            self._add_stages()
            self.flow = Flow(steps.graph, steps.builder, self._stages, admission, _call_back)

    @property
    def most_calls(self) -> int:
        return sum(lane.slots.ceiling for lane in self._lanes.values()) or self._admission.ceiling

    def connect(
        self, feed: Feed, record: Callable[[Outcome], None], running: Running, pool: Pool | None
    ) -> tuple[list[Rules], list[Lane], Work]:
        """Return what the engine takes."""
        if self.flow is None:
            rules = self._rules(self._steps.factories[0], self._admission, record, running, pool)
            return [rules], [Lane(self._admission, feed.take, _is_on_loop(self._job))], feed
        self.flow.connect(feed, record)
        pairs = zip(self._steps.factories, self._admissions, strict=True)
        all_rules = [self._rules(factory, admission, self.flow.record, running, pool) for factory, admission in pairs]
        return all_rules, list(self._lanes.values()), self.flow

    def counts(self) -> list[StepCounts]:
        """Return those of a group's steps as they are now. Any thread may ask."""
        found = []
        for at, waiting in enumerate(self.flow.items_at() if self.flow else ()):
            counts = self._stages[at].counts
            least = max(counts.seconds / counts.width, self._admissions[at].rated_seconds)
            found.append(
                replace(counts, waiting=waiting, seconds=round(counts.seconds, 6), least_seconds=round(least, 6))
            )
        return found

    def count_kept(self, rows: OutcomeBlock) -> None:
        """For items of a group that are kept whole."""
        for steps in filter(None, rows.steps):
            for stage, row in zip(self._stages, steps, strict=False):
                stage.counts.skipped += row.state == SKIPPED
                stage.counts.kept += row.state == SUCCESS

    def _add_stages(self) -> None:
        job, parents = self._job, [factory.builder.parent for factory in self._steps.factories]
        usual = self._admission.ceiling if _own_width(job, job) else usable_cpus()
        sharing = [each for each in parents if not self._has_own_lane(each)]
        queues: dict[object, Queue] = {}
        self._admissions = []
        for number, parent in enumerate(parents):
            is_shared, is_on_loop = not self._has_own_lane(parent), _is_on_loop(parent)
            if is_shared:
                width = usual * sum(_is_on_loop(each) == is_on_loop for each in sharing)
            else:
                width = _own_width(job, parent) or (min(usual, usable_cpus()) if _is_remote(parent) else usual)
            self._admissions.append(admission := Admission(width, rate_of(job, parent)))
            if (lane := (None if is_shared else number, is_on_loop)) not in queues:
                queue = queues[lane] = Queue(Admission(width) if is_shared else admission, job.stop)
                self._lanes[lane] = Lane(queue.slots, queue.take, is_on_loop)
            self._add_stage(number, queues[lane], is_shared=is_shared)

    def _add_stage(self, number: int, queue: Queue, *, is_shared: bool) -> None:
        builder, width = self._steps.factories[number].builder, queue.slots.ceiling
        step, size = builder.step, builder.parent.policy.batch_size
        assert step is not None
        width = width if step.iterates else min(width, math.ceil(self._admission.ceiling / (size or 1)))
        own = StepCounts(step.name, width, size, parents=step.graph.nodes[step.at].parents)
        counts = self._stages[step.at].counts if step.lists_input else own
        goes_first = is_shared and bool(step.graph.nodes[step.at].parents)
        self._stages.append(stage := Stage(number, builder, queue, counts, goes_first=goes_first))
        if step.lists_input:
            self._stages[step.at].listing = stage

    def _has_own_lane(self, parent: Parent) -> bool:
        step, policy = parent.step, parent.policy
        assert step is not None
        is_limited = _own_width(self._job, parent) or policy.batch_size or policy.rate_limit or policy.adaptive
        return not step.lists_input and bool(is_limited or step.iterates or _is_remote(parent))

    def _rules(
        self,
        factory: TaskFactory,
        admission: Admission,
        record: Callable[[Outcome], None],
        running: Running,
        pool: Pool | None,
    ) -> Rules:
        builder, group = factory.builder, self._job.recipe.group
        policy, step = builder.parent.policy, group.steps[builder.step.at] if group and builder.step else None
        retries = Retries(policy, admission, _own_retries(step) if step else None)
        warn_of_uncounted_unit(policy)
        cost = Cost(policy.cost, admission.rate, builder.partial_arguments) if policy.cost and admission.rate else None
        return Rules(
            task_for=partial(ProcessTask, factory, pool) if pool and _is_remote(builder.parent) else factory.task_for,
            record=record,
            admission=admission,
            running=running,
            stop=self._job.stop,
            retries=retries,
            adaptive=retries.adaptive,
            cost_of=cost.of if cost else None,
            timeout=None if policy.timeout is None else seconds(policy.timeout),
            labels_need_tasks=builder.labels.needs_context or step is not None,
            splits=policy.split_failed_batches,
            execution_timeout=seconds(limit) if step and (limit := step.field("execution_timeout")) else None,
            before_own_retry=self.flow.before_own_retry if self.flow else None,
        )


def _own_width(job: Job, step: Parent) -> int | None:
    limits = [limit for limit in (step.node.max_active_tis_per_dag, step.node.max_active_tis_per_dagrun) if limit]
    # Such a limit also bounds how many shares run at once, so together they stay within it.
    shares = job.share.across if job.share else 1
    return step.recipe.concurrency or (max(1, min(limits) // shares) if limits else None)


def _is_remote(step: Parent) -> bool:
    return step.policy.run_in == "process"


def _is_on_loop(step: Parent) -> bool:
    return step.recipe.pattern.seems_async and not _is_remote(step)


def _own_retries(step: Step) -> OwnRetries:
    longest = step.field("max_retry_delay")
    delay, backoff = seconds(step.field("retry_delay")), step.field("retry_exponential_backoff")
    return OwnRetries(step.field("retries") or 0, delay, backoff, longest and seconds(longest))


def _call_back(outcome: Outcome, state: str) -> None:
    task, error = outcome.followed or outcome.task, next(iter((outcome.errors or {}).values()), None)
    is_single = not outcome.slice.is_batch
    if is_single and outcome.values[0] is not None:
        task.xcoms.update({RETURN_KEY: outcome.values[0]})
    followups.fire(followups.Followup(task, task.index, outcome.state, error), state)
    value = task.xcoms.pop(RETURN_KEY, None)
    if is_single and error is None:
        outcome.values, outcome.pushed = [value], dict(task.xcoms)
    task.release()
