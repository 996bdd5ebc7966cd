"""`ProcessTask`: what stands in the task for an attempt that a worker runs."""

from __future__ import annotations

import pickle
import threading
from typing import Any

from taskiter_runner import options
from taskiter_runner.core.block import Slice
from taskiter_runner.core.outcome import Outcome
from taskiter_runner.core.stop import Stopped
from taskiter_runner.engine.processes import wire
from taskiter_runner.engine.processes.pool import Pool, WorkerProcess
from taskiter_runner.items.factory import TaskFactory
from taskiter_runner.items.task import IndexedTask


class ProcessTask(IndexedTask):
    """Its one step blocks until the worker answers. Its own operator never runs, and is there for the callbacks."""

    is_remote = True
    may_wait = False
    has_on_kill = True

    def __init__(self, factory: TaskFactory, pool: Pool, given: Slice) -> None:
        super().__init__(factory.builder, given)
        self._factory = factory
        self._pool = pool
        self._process: WorkerProcess | None = None
        self._is_killed = False
        self._lock = threading.Lock()
        self._label: str | None = None
        self._twin: Any = None
        """For a plain function, whose own operator is made only if something asks for it."""

    def prepare(self) -> None:
        if call := self._factory.call_for(self.slice):
            self._twin = call.operator
        else:
            super().prepare()

    def reserve(self) -> None:
        """Get a worker now, so that the time this takes counts towards no timeout and bunches no starts."""
        self._process = self._pool.take()

    def equip(self) -> None:
        """Its worker has the resources."""
        if self._process is not None:
            self._pool.equip(self._process)

    @property
    def context(self) -> Any:
        if self._twin is not None and self._context is None:
            self._make_operator()
        return super().context

    @property
    def label(self) -> str | None:
        return self._label or super().label

    def execute(self) -> Any:
        """Return the worker's reply, if the call has returned there."""
        reply = self._pool.reply_of(self._hand_over())
        self.give_back()
        self._label, self.is_unflushed = reply.label, reply.is_unflushed
        self.xcoms.update(reply.pushed)
        for flag in reply.took:
            self.note_read(flag)
        if reply.error is not None:
            raise reply.error.unpack()
        return reply

    def outcome_of(self, result: Any) -> Outcome:
        values, errors, *rest = result.returned
        errors = {offset: each.unpack() for offset, each in errors.items()}
        outcome = Outcome(self, self.slice, values, errors, *rest)
        outcome.held = result.held and pickle.loads(result.held)
        return outcome

    def on_kill(self) -> None:
        """Returns once the worker has ended."""
        with self._lock:
            self._is_killed, process = True, self._process
        if process is not None:
            process.kill(options.kill_grace_seconds() / 2)

    def _operator_or_twin(self) -> Any:
        return self._twin or self.operator

    def _make_operator(self) -> list[Any]:
        rendered = super()._make_operator()
        if self.builder.parent.recipe.pattern.is_decorated:  # As running it would.
            self._context.update(self.operator.op_kwargs)
        return rendered

    def _hand_over(self) -> WorkerProcess:
        given = self.slice
        try:
            fields = range(len(given.positions)), given.index, given.arguments, tuple(given.literals), None
            of_step = (given.step, call.members_to_send(), given.retries) if (call := self.as_step) else ()
            request = wire.dumps((*fields, given.key, given.label, given.is_batch, self.state_name, *of_step))
        except Exception as error:
            self.give_back()
            source = self.builder.parent.recipe.inputs.source
            raise TypeError(
                f"the item {f'from {source.of} ' if source else ''}can't be sent to a worker process ({error}); "
                "pass what can't be pickled through partial()"
            ) from error
        if (process := self._process) is None or not process.send(request):  # It died while idle.
            process = self._pool.start()
            with self._lock:
                if self._is_killed:
                    raise Stopped
                self._process = process
            if not self.is_equipped:
                self.equip()
            if not process.send(request):
                raise process.death()
        return process

    def give_back(self) -> None:
        with self._lock:
            if self._process is not None and not self._is_killed:
                self._pool.give_back(self._process)
            self._process = None
