"""`IndexedTask`: one attempt at one item."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator
from airflow.sdk.exceptions import TaskDeferred

from taskiter_runner import fingerprint
from taskiter_runner.record import rows
from taskiter_runner.results import codec
from taskiter_runner.sdk import execution, pattern, pods
from taskiter_runner.sdk.assets import emitted_by
from taskiter_runner.sdk.xcom_keys import check_key
from taskiter_runner.sdk.xcoms import RETURN_KEY

if TYPE_CHECKING:
    from taskiter_runner.indexed.builder import Builder
    from taskiter_runner.inputs.items import Item


class IndexedTask:
    """
    Runs an operator of its own, the way Airflow would. One thread at a time runs it; any may ask for its label.

    An attempt is a series of steps with waits between them. Each step gets a new operator, as it does in Airflow.
    """

    # Defaults on the class, as most tasks never set them and 50,000 are made each second.
    fingerprint = fingerprint.NONE
    attempt = 1
    started = 0.0
    is_async = False
    is_rendering = False
    reschedules = 0
    is_spent = False
    """Whether it has succeeded, has no callback to run, and has let go of its operator."""
    in_thread: Future[Any] | None = None
    """Its latest step that the loop gave to a thread."""
    _context: Any = None
    _pushed: dict[str, str] | None = None
    _first_poke: datetime | None = None

    def __init__(self, builder: Builder, item: Item) -> None:
        self.builder = builder
        self.item = item
        self.index = item.index

    def prepare(self) -> None:
        """Make the operator and render its templates."""
        self._context = self.builder.make_context(self)
        pods.label(self.operator, self.index)
        rendered = self.builder.render(self)
        self.fingerprint = self.fingerprint or self.builder.fingerprint(self.item, rendered)
        self.is_async = pattern.only_awaits(self.operator.__class__) and self.operator.is_async

    @property
    def context(self) -> Any:
        """Until there is an operator, or if making one failed, a context around a stand-in."""
        if self._context is None:
            self._context = self.builder.context_around(self, self.builder.stand_in())
        return self._context

    @property
    def operator(self) -> Any:
        return self.context["task"]

    @property
    def label(self) -> str | None:
        return self.builder.labels.of(self)

    @property
    def name(self) -> str:
        return self.builder.labels.name(self.index, self.label)

    @property
    def may_wait(self) -> bool:
        """Whether the operator says that it will defer or reschedule itself."""
        return any(getattr(self.operator, flag, False) is True for flag in ("deferrable", "reschedule")) or bool(
            self.operator.start_from_trigger
        )

    @property
    def has_on_kill(self) -> bool:
        return type(self.operator).on_kill is not BaseOperator.on_kill

    def on_kill(self) -> None:
        self.operator.on_kill()

    # -- Steps

    def execute(self) -> Any:
        operator = self.operator
        if operator.start_from_trigger and (start := operator.start_trigger_args):
            trigger = pkgutil.resolve_name(start.trigger_cls)(**(start.trigger_kwargs or {}))
            raise TaskDeferred(
                trigger=trigger, method_name=start.next_method, kwargs=start.next_kwargs, timeout=start.timeout
            )
        return execution.execute(self._context["ti"], self._context, operator.execute)

    async def aexecute(self) -> Any:
        return await execution.aexecute(self._context["ti"], self._context)

    def poke_again(self) -> Any:
        self.reschedules += 1
        IndexedTask.prepare(self)
        return IndexedTask.execute(self)

    def resume(self, method: str, arguments: dict[str, Any]) -> Any:
        IndexedTask.prepare(self)
        resume = functools.partial(self.operator.resume_execution, next_method=method, next_kwargs=arguments)
        return execution.execute(self._context["ti"], self._context, resume)

    # -- For its task instance

    def push(self, key: str, value: Any) -> None:
        check_key(key)
        if self._pushed is None:
            self._pushed = {}
        self._pushed[key] = _encoded(value)

    def pulled(self, key: str, default: Any) -> Any:
        return codec.decode(self._pushed[key]) if self._pushed and key in self._pushed else default

    def pull(self, request: Hashable, fetch: Callable[[], Any]) -> Any:
        """Templates ask the same thing for every item, so they share the answer."""
        return self.builder.job.lookups.get(request, fetch) if self.is_rendering else fetch()

    def first_poke(self) -> datetime:
        self._first_poke = self._first_poke or datetime.now(UTC)
        return self._first_poke

    # -- What is stored

    def row_for(self, result: Any) -> str:
        """Raises if the result can't be stored."""
        value = self._result_text(result, self.operator)
        assets = emitted_by(self.operator, self._context, self.builder.job.node.outlets)
        if not (self.operator.on_success_callback or self._context["map_index_template"]):
            # The context refers back to this task. Left to the garbage collector, it would cost a third more time.
            self._context, self.is_spent = None, True
        return rows.write(self.index, self.fingerprint, value, self._pushed, assets)

    def row_for_skip(self) -> str:
        return rows.write(self.index, self.fingerprint, rows.SKIPPED, self._pushed, None)

    def _result_text(self, result: Any, operator: Any) -> str:
        pushed = self._pushed.pop(RETURN_KEY, None) if self._pushed else None
        if not operator.do_xcom_push:
            return pushed or rows.NO_VALUE
        if result is None:
            return pushed or "null"
        if operator.multiple_outputs:
            if not isinstance(result, Mapping):
                raise TypeError(f"multiple_outputs needs a dict, and the result is a {type(result).__name__}")
            for key, value in result.items():
                if key != RETURN_KEY:
                    self.push(key, value)
        return _encoded(result)


def _encoded(value: Any) -> str:
    try:
        return codec.encode(value)
    except Exception as error:
        raise TypeError(f"a value of type {type(value).__name__} can't be stored as an XCom: {error}") from error
