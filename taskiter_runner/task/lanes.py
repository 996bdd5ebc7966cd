"""Setting up the engine for one try: each step's width and rules, the lanes that they run in, and a group's flow."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import Any

from msgspec.structs import replace

from taskiter_runner.core.block import Slice
from taskiter_runner.core.extent import Extent
from taskiter_runner.core.graph import RETURN_KEY
from taskiter_runner.core.look_ahead import LookAhead
from taskiter_runner.core.outcome import Outcome, StepCounts
from taskiter_runner.core.outcome_block import FAILED, SKIPPED, SUCCESS, OutcomeBlock
from taskiter_runner.core.policy import Rate, failures_allowed, is_percentage, label_fields, parse_rate, seconds
from taskiter_runner.core.wait import MAX_WAITS, Wait
from taskiter_runner.engine.admission import Admission
from taskiter_runner.engine.attempt import Rules
from taskiter_runner.engine.charges import Charges, warn_of_uncounted_unit
from taskiter_runner.engine.feed import Feed
from taskiter_runner.engine.flow import Flow
from taskiter_runner.engine.gathering import Gatherer
from taskiter_runner.engine.loop import Lane, Work
from taskiter_runner.engine.overtaking import Overtaking
from taskiter_runner.engine.processes.pool import Pool
from taskiter_runner.engine.processes.task import ProcessTask
from taskiter_runner.engine.retries import OwnRetries, Retries
from taskiter_runner.engine.running import Running
from taskiter_runner.engine.stage import Queue, Stage
from taskiter_runner.engine.windows import Meter
from taskiter_runner.items.builder import Builder
from taskiter_runner.items.parent import Parent
from taskiter_runner.items.recipe import Step
from taskiter_runner.report.text import plural
from taskiter_runner.task import followups
from taskiter_runner.task.cpus import usable_cpus
from taskiter_runner.task.job import Job
from taskiter_runner.task.steering import WIDEST, Settings, steer
from taskiter_runner.task.steps import Steps

_MOST_IN_FLIGHT = 100_000
_VALUES_NAMED = 3


class Lanes:
    """
    A task has one lane, which takes its slices straight from the feed.

    In a group, a step with a limit of its own has one, and so threads of its own for what it keeps on them. The others
    share one, or two if some are async, in which a thread goes from one step of an item on to the next.
    """

    def __init__(self, job: Job, steps: Steps, extent: Extent) -> None:
        self.flow: Flow | None = None
        self._job, self._steps = job, steps
        self._parents = [factory.builder.parent for factory in steps.factories]
        self._whole = Settings(job)
        self._settings = [Settings(parent) for parent in self._parents] if steps.graph else [self._whole]
        self._templates = list(dict.fromkeys(each for own in (self._whole, *self._settings) for each in own.templates))
        self._is_over = threading.Event()
        policy, tolerated = job.policy, job.policy.tolerated_failures
        self.admission = self._admission_for(
            job,
            self._whole,
            self._whole_width(),
            closes_after=failures_allowed(tolerated, extent.most) if policy.fail_fast else None,
            tolerated=tolerated if policy.fail_fast and not extent.is_known and is_percentage(tolerated) else None,
        )
        """That of whole items."""
        self._admissions = [self.admission]
        self._charges = [_charges_for(factory.builder) for factory in steps.factories]
        self._stages: list[Stage] = []
        self._lanes: dict[object, Lane] = {}
        if steps.graph is not None:
            self._add_stages()
            self.flow = Flow(steps.graph, steps.builder, self._stages, self.admission, _call_back)
        self._apply_settings()

    @property
    def most_calls(self) -> int:
        """How many may ever run at once."""
        now = sum(lane.slots.ceiling for lane in self._lanes.values()) or self.admission.ceiling
        return max(now, WIDEST) if any(each.option == "task_concurrency" for each in self._templates) else now

    def gatherer(self) -> Gatherer:
        """Return what cuts the task's items into slices."""
        return Gatherer(None) if self.flow else self._gatherer_for(0)

    def connect(
        self, feed: Feed, record: Callable[[Outcome], None], running: Running, pool: Pool | None
    ) -> tuple[list[Rules], list[Lane], Work]:
        """Return what the engine takes."""
        if self.flow is None:
            rules, lane = self._rules(0, record, running, pool), Lane(self.admission, feed.take, _is_on_loop(self._job))
            _let_overtake(lane, rules, feed.take, feed.is_held, LookAhead())
            return [rules], [lane], feed
        self.flow.connect(feed, record)
        all_rules = [self._rules(number, self.flow.record, running, pool) for number in range(len(self._stages))]
        for number, stage in enumerate(self._stages):
            lane = self._lanes[self._lane_of(number)]
            _let_overtake(lane, all_rules[number], stage.queue.take, lambda: bool(self._job.stop.cause), None)
        return all_rules, list(self._lanes.values()), self.flow

    @contextmanager
    def steered(self) -> Iterator[None]:
        """Meanwhile, its templates are rendered again and again."""
        if self._templates:
            stop = self._job.stop
            stop.thread("steering", lambda: steer(self._templates, self._apply_settings, stop, self._is_over.wait))
        try:
            yield
        finally:
            self._is_over.set()

    def waits(self) -> list[Wait]:
        """Any thread may ask."""
        found, now = [], monotonic()
        named = [(stage.step.name, each) for stage, each in zip(self._stages, self._admissions, strict=False)]
        for step, admission in [(None, self.admission), *named]:
            own = admission.stops() if step and self.admission.paused_by else admission.waits(now)
            found += [replace(wait, step=step) for wait in own]
        return found[:MAX_WAITS]

    def brake(self) -> str | None:
        """Say in words what ``stop_after`` has stopped, if anything."""
        said = []
        for number, admission in [(None, self.admission), *enumerate(self._admissions if self.flow else ())]:
            if stops := admission.stops():
                values = [repr(each.value) for each in stops[:_VALUES_NAMED] if each.value is not None]
                values += [f"{more:,} more"] if (more := admission.stopped_values - len(values)) else []
                where = "" if number is None else f" at the step {self._stages[number].step.name}"
                of_values = f" of {' and '.join(values)}" if values else ""
                said.append(f"{plural(admission.stop_after or 0, 'item')}{of_values} in a row failed{where}")
        return "; ".join(said) or None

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
                stage.counts.failed += row.state == FAILED

    # -- Widths and rates

    def _own_width(self, parent: Parent, settings: Settings) -> int | None:
        if (given := settings.concurrency.value) is not None:
            return max(1, int(given))  # 0 is a pause.
        node = parent.node
        limits = [limit for limit in (node.max_active_tis_per_dag, node.max_active_tis_per_dagrun) if limit]
        # Such a limit also bounds how many shares run at once, so together they stay within it.
        return max(1, min(limits) // self._shares_at_once) if limits else None

    @property
    def _shares_at_once(self) -> int:
        return self._job.share.at_once if self._job.share else 1

    def _whole_width(self) -> int:
        """Return how many calls of a task run at once, or how many items of a group are in flight."""
        job, cpus = self._job, usable_cpus()
        if own := self._own_width(job, self._whole):
            return own
        steps = [
            (self._own_width(*each), each[0].policy.batch_size) for each in zip(job.steps, self._settings, strict=False)
        ]
        if not any(width or size for width, size in steps):
            return cpus
        return min(sum((width or cpus) * (size or 1) for width, size in steps), _MOST_IN_FLIGHT)

    def _width_of(self, number: int) -> int:
        """Return that of a step's lane."""
        parent, lane = self._parents[number], self._lane_of(number)
        usual = self._own_width(self._job, self._whole) or usable_cpus()
        if lane[0] is None:
            return usual * sum(self._lane_of(each) == lane for each in range(len(self._parents)))
        own = self._own_width(parent, self._settings[number])
        return own or (min(usual, usable_cpus()) if _is_remote(parent) else usual)

    def _admission_for(self, parent: Parent, settings: Settings, width: int, **closing: Any) -> Admission:
        policy, meters = parent.policy, []
        for number, (limit, rate) in enumerate(zip(policy.limits, settings.rates, strict=True)):
            warn_of_uncounted_unit(policy, limit, rate.value)
            per = None if limit.per is None else policy.pers.index(limit.per)
            meters.append(meter := Meter(number, rate.value, Rate(1, 1), per, is_alone=len(settings.rates) == 1))
            if self._job.share and self._job.share.follows_another:
                meter.taken_over_at, meter.has_costs = monotonic(), limit.cost is not None
        return Admission(width, meters, adaptive=policy.adaptive, stop_after=policy.stop_after, **closing)

    def _apply_settings(self) -> None:
        now, of_whole = monotonic(), self._whole.paused_by
        for admission, settings in zip(self._admissions, self._settings, strict=True):
            for meter, setting in zip(admission.meters, settings.rates, strict=True):
                if rate := parse_rate(setting.value):  # During a pause the last one stands.
                    meter.text, meter.rate = setting.shown, rate.share(self._shares_at_once)
        self.admission.steer(now, self._whole_width(), of_whole)
        for number, stage in enumerate(self._stages):
            width, paused_by = self._width_of(number), of_whole or self._settings[number].paused_by
            for admission in {self._admissions[number], stage.queue.slots}:
                admission.steer(now, width, paused_by)
            if not stage.step.lists_input:
                calls = math.ceil(self.admission.ceiling / (stage.counts.batch_size or 1))
                stage.counts.width = width if stage.step.iterates else min(width, calls)

    # -- Steps

    def _add_stages(self) -> None:
        queues: dict[object, Queue] = {}
        self._admissions = []
        for number, parent in enumerate(self._parents):
            lane, width = self._lane_of(number), self._width_of(number)
            self._admissions.append(admission := self._admission_for(parent, self._settings[number], width))
            admission.on_stop = self.admission.close  # Its own slots go on, to call off what waits for them.
            if lane not in queues:
                queue = queues[lane] = Queue(Admission(width) if lane[0] is None else admission, self._job.stop)
                self._lanes[lane] = Lane(queue.slots, queue.take, _is_on_loop(parent))
            self._add_stage(number, queues[lane], is_shared=lane[0] is None)

    def _add_stage(self, number: int, queue: Queue, *, is_shared: bool) -> None:
        builder = self._steps.factories[number].builder
        step, size = builder.step, builder.parent.policy.batch_size
        assert step is not None
        own = StepCounts(step.name, step.graph.nodes[step.at].parents, width=1, batch_size=size)
        counts = self._stages[step.at].counts if step.lists_input else own
        goes_first = is_shared and bool(step.graph.nodes[step.at].parents)
        stage = Stage(number, builder, queue, counts, self._gatherer_for(number), goes_first=goes_first)
        self._stages.append(stage)
        if step.lists_input:
            self._stages[step.at].listing = stage

    def _lane_of(self, number: int) -> tuple[int | None, bool]:
        """Return a step's number if it has a lane of its own, and whether that is on the loop."""
        parent = self._parents[number]
        step, policy = parent.step, parent.policy
        assert step is not None
        is_limited = policy.batch_size or policy.rate_limit or policy.adaptive or policy.stop_after
        has_own = is_limited or self._own_width(parent, self._settings[number]) or step.iterates or _is_remote(parent)
        return number if has_own and not step.lists_input else None, _is_on_loop(parent)

    def _gatherer_for(self, number: int) -> Gatherer:
        policy, waitlist = self._parents[number].policy, self._admissions[number].waitlist
        given = policy.batch_size, seconds(policy.batch_wait), policy.batch_cost, self._charges[number]
        return Gatherer(*given) if waitlist is None else Gatherer(*given, waitlist.has_calls_of)

    def _rules(self, number: int, record: Callable[[Outcome], None], running: Running, pool: Pool | None) -> Rules:
        factory, group = self._steps.factories[number], self._job.recipe.group
        builder, admission = factory.builder, self._admissions[number]
        policy, step = builder.parent.policy, group.steps[builder.step.at] if group and builder.step else None
        return Rules(
            task_for=partial(ProcessTask, factory, pool) if pool and _is_remote(builder.parent) else factory.task_for,
            record=record,
            admission=admission,
            running=running,
            stop=self._job.stop,
            retries=Retries(policy, _own_retries(step) if step else None),
            charges=self._charges[number] if policy.limits else None,
            timeout=None if policy.timeout is None else seconds(policy.timeout),
            labels_need_tasks=builder.labels.needs_context or step is not None,
            splits=policy.split_failed_batches,
            execution_timeout=seconds(limit) if step and (limit := step.field("execution_timeout")) else None,
            before_own_retry=self.flow.before_own_retry if self.flow else None,
            leave=self.flow.leave if self.flow else None,
        )


def _charges_for(builder: Builder) -> Charges | None:
    policy, step = builder.parent.policy, builder.step
    if not (policy.limits or policy.batch_cost):
        return None
    if step and (late := step.late.intersection(name for per in policy.pers for name in label_fields(per))):
        raise TypeError(
            f"the per of the step {step.name} names {min(late)!r}, which holds a template or .map() beside an item's "
            "value; make that value in an earlier step"
        )
    return Charges(
        policy, builder.labels.shared, builder.partial_arguments, step.taken if step and step.iterates else ()
    )


def _let_overtake(
    lane: Lane, rules: Rules, take: Callable[[], Slice | None], is_held: Callable[[], bool], ahead: LookAhead | None
) -> None:
    if rules.admission.waitlist is not None:
        lane.overtaking = Overtaking(rules, take, is_held, ahead)
        lane.take = lane.overtaking.take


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
