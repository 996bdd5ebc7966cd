"""`IndexedTask`: an operator and a context for one attempt at one slice, which is an item or a batch."""

from __future__ import annotations

import functools
import json
import logging
import pkgutil
import threading
from collections.abc import Callable, Collection, Hashable, Iterable
from datetime import UTC, datetime
from typing import Any

from airflow.sdk import BaseOperator
from airflow.sdk.exceptions import AirflowSkipException, TaskDeferred

from taskiter_runner.core.ambient import turns
from taskiter_runner.core.ambient.owners import Owner
from taskiter_runner.core.block import Slice
from taskiter_runner.core.connection_errors import is_connection_error
from taskiter_runner.core.current import CURRENT
from taskiter_runner.core.indexes import spell_indexes
from taskiter_runner.core.outcome import Outcome, State
from taskiter_runner.core.outcome_block import TOOK_RUN
from taskiter_runner.items import batch_results
from taskiter_runner.items.builder import Builder
from taskiter_runner.items.context_reads import names_the_run
from taskiter_runner.items.flushing import Buffer
from taskiter_runner.items.shared import Opened
from taskiter_runner.items.steps import StepCall
from taskiter_runner.items.xcoms import OfBatchedStep, PushedXComs, encoded, handed_on
from taskiter_runner.sdk import execution, pattern, pods
from taskiter_runner.sdk.assets import emitted_by
from taskiter_runner.sdk.isolation import Copies
from taskiter_runner.sdk.xcoms import RETURN_KEY

log = logging.getLogger("taskiter")

_SETTING = threading.RLock()


class IndexedTask(Owner):
    """
    Runs an operator of its own, the way Airflow would. Each step gets a new operator, as it does in Airflow.

    One thread at a time runs it; any may ask for its names and its context. Only its own methods change it.
    """

    # Few tasks use these. The others are set on the instance, as Python reads those faster.
    is_remote = False
    """Whether it only blocks until its item has run elsewhere, and its `on_kill` is sure to end that."""
    render_error: Exception | None = None
    """Why `prepare` has left it without a fingerprint, if that may be for want of its resources."""
    reschedules = 0
    took: frozenset[int] = frozenset()
    """In an incremental task, the flags for what it has read from its context."""
    _is_rendering = False
    buffers: Collection[Buffer] = ()
    """One for each resource that it has got."""
    _first_poke: datetime | None = None

    def __init__(self, builder: Builder, given: Slice, call: Any = None) -> None:
        self.builder = builder
        self.slice = given
        self.index = given.index
        self.own = None
        self.is_async = False
        self.timeout: float | None = None
        """The ``execution_timeout`` that its operator has set for itself. The task's own bounds the whole task."""
        self.after_step: list[Callable[[BaseException | None], object]] | None = None
        self.is_equipped = not builder.supplies
        """If not, `equip` must come before each blocking step, or `aequip` before an async one."""
        self._opened: Opened | None = None
        self._context: Any = None
        self.is_unflushed = False
        """Once it has ended: whether a resource may hold its work until the teardown."""
        self._xcoms: PushedXComs | None = None
        self._call = call
        """For a plain function, how it is called."""
        self._arguments: dict[str, Any] | None = None

    def prepare(self) -> None:
        """Make the operator, render its templates and complete the fingerprint."""
        self.builder.fingerprints.complete(self.slice, None)
        try:
            rendered = turns.in_turn(self._make_operator)
        except Exception as error:
            if self.is_equipped:
                raise
            return self._prepare_without_operator(error)
        self.builder.fingerprints.complete(self.slice, rendered)
        operator = self.operator
        self.is_async = pattern.only_awaits(operator.__class__) and operator.is_async and not self.is_remote
        if operator.execution_timeout and operator.execution_timeout != self.builder.parent.node.execution_timeout:
            self.timeout = operator.execution_timeout.total_seconds()

    def reserve(self) -> None:
        """For one that `is_remote`: get what it needs in order to start at once."""

    def give_back(self) -> None:
        """Undo `reserve`."""

    def equip(self) -> None:
        """On the thread of its next step, get its resources. An error is the whole task's."""
        self.builder.parent.resources.close_broken()
        self._opened = {supply: supply.get() for supply in self.builder.supplies}
        self._note_buffers()

    async def aequip(self) -> None:
        self._opened = {supply: await supply.aget() for supply in self.builder.supplies}
        self._note_buffers()
        self.is_equipped = True

    def _note_buffers(self) -> None:
        self.buffers = {*self.buffers, *(each for supply in self.builder.supplies for each in supply.buffers())}
        for buffer in self.buffers:
            buffer.before_item(self._user)

    @property
    def _user(self) -> Hashable:
        """What tells it from the other calls that may be running."""
        given = self.slice
        return (self.index, given.step, given.members[0].position) if given.members else self.index

    @property
    def as_step(self) -> StepCall | None:
        return (
            None if (step := self.builder.step) is None else StepCall(step, self.slice, is_rendering=self._is_rendering)
        )

    @property
    def state_name(self) -> str:
        """What sets its keys in the task state store apart."""
        given, names, step = self.slice, self.builder.state_names, self.builder.step
        return given.state_name or (
            names.of_step(step.name, given, outlasts_try=step.keeps_state) if step else names.of(given)
        )

    @property
    def context(self) -> Any:
        """Until there is an operator, or if making one failed, a context around a stand-in."""
        if (context := self._context) is None:
            context = self._context = self.builder.context_around(self, self.builder.stand_in())
        return context

    @property
    def operator(self) -> Any:
        return self.context["task"]

    @property
    def label(self) -> str | None:
        """That of a batch is its size, as in ``load[500] (batch of 250)``, unless the context has one."""
        labels, given = self.builder.labels, self.slice
        is_size = given.is_batch and not labels.needs_context
        label = self._size() if is_size else labels.of(given.arguments, given.label, self)
        return ", ".join(filter(None, [label, call.label])) if (call := self.as_step) else label

    @property
    def label_in_log(self) -> str | None:
        if self.slice.is_batch and self.builder.labels.needs_context:
            return ", ".join(filter(None, [self._size(), self.label]))
        return self.label

    @property
    def name(self) -> str:
        return self.builder.labels.name(self.index, self.label)

    def early_name(self) -> str:
        """Return its name without a label that would need the context, which is not complete before it runs."""
        labels, given = self.builder.labels, self.slice
        if given.is_batch:
            return labels.name(self.index, self._size())
        if (step := self.builder.step) is not None:
            return f"{labels.task_name}[{self.index}] (step {step.name})"
        if labels.are_own:
            return labels.name(self.index, labels.of(given.arguments, None, None))
        return f"{labels.task_name}[{self.index}]"

    @property
    def may_wait(self) -> bool:
        """Whether the operator says that it will defer or reschedule itself."""
        operator = self.operator
        flags = (getattr(operator, "deferrable", False), getattr(operator, "reschedule", False))
        return flags[0] is True or flags[1] is True or bool(operator.start_from_trigger)

    @property
    def retry_policy(self) -> Any:
        """The task's, unless its operator has set another for itself."""
        return self._operator_or_twin().retry_policy

    @property
    def has_on_kill(self) -> bool:
        return type(self.operator).on_kill is not BaseOperator.on_kill

    def on_kill(self) -> None:
        self.operator.on_kill()

    # -- Steps

    def execute(self) -> Any:
        if self._opened is not None:
            self._make_operator()
        return self._execute()

    def _execute(self) -> Any:
        operator = self.operator
        if operator.start_from_trigger and (start := operator.start_trigger_args):
            trigger = pkgutil.resolve_name(start.trigger_cls)(**(start.trigger_kwargs or {}))
            raise TaskDeferred(
                trigger=trigger, method_name=start.next_method, kwargs=start.next_kwargs, timeout=start.timeout
            )
        return execution.execute(self._context["ti"], self._context, operator.execute)

    async def aexecute(self) -> Any:
        if self._opened is not None:
            self._make_operator()
        return await execution.aexecute(self._context["ti"], self._context)

    def poke_again(self) -> Any:
        self.reschedules += 1
        self._make_operator()
        return self._execute()

    def resume(self, method: str, arguments: dict[str, Any]) -> Any:
        self._make_operator()
        resume = functools.partial(self.operator.resume_execution, next_method=method, next_kwargs=arguments)
        return execution.execute(self._context["ti"], self._context, resume)

    def before_leaving_thread(self, tidy: Callable[[BaseException | None], object]) -> None:
        """During a blocking step: have this called on its thread when it is over, with any error. It must not raise."""
        self._set_once("after_step", []).append(tidy)

    def leave_thread(self, error: BaseException | None) -> None:
        tidies, self.after_step = self.after_step, None
        for tidy in reversed(tidies or ()):
            tidy(error)

    # -- For its task instance

    @property
    def xcoms(self) -> PushedXComs:
        if self._xcoms is None:
            self._set_once("_xcoms", OfBatchedStep() if self.slice.is_batch and self.builder.step else PushedXComs())
        return self._xcoms  # type: ignore[return-value]

    def pull(self, request: Hashable, fetch: Callable[[], Any]) -> Any:
        """Templates ask the same thing for every item, so they share the answer."""
        return self.builder.parent.lookups.get(request, fetch) if self._is_rendering else fetch()

    def note_read(self, flag: int) -> None:
        """Its outcome serves another Dag run only if that has the same value for what the flag stands for."""
        if flag in self.took or self._is_rendering or not self.builder.is_incremental:
            return
        given = self.slice
        with _SETTING:
            self.took |= {flag}
            for member in given.members:
                if (took := getattr(member.flight, "took", None)) is not None:  # A worker process has no flights.
                    took.append((member.step, flag))
            for at in given.positions if given.block.took and not given.members else ():
                given.block.took[at] |= flag

    def first_poke(self) -> datetime:
        self._first_poke = self._first_poke or datetime.now(UTC)
        return self._first_poke

    # -- Its end

    def outcome_of(self, result: Any) -> Outcome:
        """Raises if the result can't be stored."""
        outcome = self._outcome_without_assets(result, self.operator)
        if emitted := emitted_by(
            self.operator, self._context, [] if self.builder.step else self.builder.parent.node.outlets
        ):
            outcome.assets = json.dumps(emitted, separators=(",", ":"))
        return outcome

    def outcome_of_skip(self, reason: str) -> Outcome:
        skips = dict.fromkeys(range(len(self.slice.positions)), reason)
        return Outcome(self, self.slice, [None] * len(skips), None, skips, dict(self._xcoms or ()) or None)

    def end(self, state: State, *, is_still_running: bool = False) -> bool:
        """Say whether a callback or a ``retry_policy`` is yet to see it."""
        if execution.has_followup(self._operator_or_twin(), state):
            return True
        if self._context is not None and not (is_still_running or self.builder.labels.needs_context):
            self.release()
        return False

    def leave_resources(self, error: BaseException | None) -> None:
        """When its last step is over, before another item can get them."""
        failure = None if isinstance(error, AirflowSkipException) else error
        if failure is not None:
            self._suspect_resources([failure])
        for buffer in self.buffers:
            self.is_unflushed |= buffer.after_item(self._user, failure)

    def _suspect_resources(self, errors: Iterable[BaseException]) -> None:
        for buffer in self.buffers if self.buffers and any(map(is_connection_error, errors)) else ():
            buffer.is_broken = True

    def release(self) -> None:
        """Let go of the operator. The context refers back to this task, so it would wait for the garbage collector."""
        self._context = None

    def forget_arguments(self) -> None:
        """For a step that has ended. Its thread may keep the task for long, and a value in memory may be large."""
        self.slice.arguments, self.slice.members = {}, self.slice.members[:1]
        self._arguments = None
        if self.slice.block.members:
            self.slice.block.arguments, self.slice.block.common = [], []

    def _set_once(self, name: str, value: Any) -> Any:
        """Return the first value that the attribute was given. Threads that the item has started may ask together."""
        with _SETTING:
            if getattr(self, name) is None:
                setattr(self, name, value)
            return getattr(self, name)

    def _operator_or_twin(self) -> Any:
        """Return the operator, or one with the same fields if that saves making it."""
        return self.operator

    def _prepare_without_operator(self, error: Exception) -> None:
        """Its constructor may need more of a resource than a stand-in. If not, its first step raises the same."""
        builder = self.builder
        if builder.has_templates or builder.has_template(self.slice):
            self.render_error = error
        else:
            builder.fingerprints.complete(self.slice, [])
        self.is_async = builder.parent.recipe.pattern.seems_async and not self.is_remote

    def _make_operator(self) -> list[Any]:
        """Return the values of the fields that had anything to render."""
        copies: Copies = {}
        self._context = context = self.builder.make_context(self, self.slice, self._opened, copies)
        pods.label(context["task"], self.index, lambda: self.state_name)
        self._is_rendering = True
        try:
            rendered = self.builder.render(self.slice, context, self._opened, copies)
        finally:
            self._is_rendering = False
        if self.builder.is_incremental:
            operator = context["task"]
            if names_the_run(getattr(operator, field, None) for field in operator.template_fields):
                self.note_read(TOOK_RUN)
        return rendered

    def _outcome_without_assets(self, result: Any, operator: Any) -> Outcome:
        pushed = self._xcoms.pop(RETURN_KEY, None) if self._xcoms else None
        if self.slice.is_batch:
            outcome = batch_results.outcome_of(self, result, pushed, operator)
            self._suspect_resources((outcome.errors or {}).values())
        elif not operator.do_xcom_push:
            outcome = Outcome(self, self.slice, [pushed])
            if (step := self.builder.step) and step.hands_on:
                outcome.held = [result if step.lists_input else handed_on(result, step)]
        elif result is None:
            outcome = Outcome(self, self.slice, [pushed or "null"])
        else:
            if operator.multiple_outputs:
                self.xcoms.push_outputs(result)
            outcome = Outcome(self, self.slice, [encoded(result)])
        if self._xcoms:
            outcome.pushed = dict(self._xcoms)
        return outcome

    def _size(self) -> str | None:
        return f"batch of {len(self.slice.positions)}" if self.slice.arguments else None

    def log_items(self) -> None:
        """Say which items a batch has, unless its name suggests them."""
        indexes = sorted({*self.slice.block.indexes}) if self.slice.members else self.slice.block.indexes
        if indexes and indexes != list(range(self.index, self.index + len(self.slice.positions))):
            token = CURRENT.set(None)  # A prefix could ask for the context, which is yet to be made.
            log.info("%s has the items %s", self.early_name(), spell_indexes(indexes))
            CURRENT.reset(token)
