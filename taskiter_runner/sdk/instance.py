"""`IndexedTaskInstance`, the ``ti`` that an indexed task sees."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Hashable, Iterable
from datetime import datetime
from typing import Any, Protocol

from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance
from pydantic import ConfigDict

from taskiter_runner.core.outcome_block import TOOK_INDEX, TOOK_RUN

_set = object.__setattr__
_FLAGS = dict.fromkeys(
    ("run_id", "id", "start_date", "end_date", "log_url", "mark_success_url", "model_dump"), TOOK_RUN
)
_FLAGS |= {"index": TOOK_INDEX, "map_index": TOOK_INDEX}
_ONLY_LOOKING = ("context_to_airflow_vars", "_run_task_state_change_callbacks", "_BasePythonVirtualenvOperator.execute")
"""What happens under these functions of Airflow's has no bearing on a result, or is accounted for otherwise."""


class InstanceOwner(Protocol):
    """What an indexed task is to its task instance."""

    index: int
    reschedules: int

    @property
    def context(self) -> Any: ...
    @property
    def xcoms(self) -> Any: ...
    def pull(self, request: Hashable, fetch: Callable[[], Any]) -> Any: ...
    def first_poke(self) -> datetime: ...
    def note_read(self, flag: int) -> None: ...

    @property
    def as_step(self) -> Any:
        """In a group, a `StepCall`."""


class IndexedTaskInstance(RuntimeTaskInstance):
    """Reads as the iterated task's instance but for the index. Whatever makes a request is left to that parent."""

    model_config = ConfigDict(defer_build=True)
    __slots__ = ("_indexed", "_parent")

    index: int

    def export_context_to_env(self) -> None:
        """Do nothing: the process has one environment, and the parent has filled it."""

    def enforces_execution_timeout(self) -> bool:
        """The parent's timeout bounds the whole task."""
        return False

    def get_template_context(self) -> Any:
        return _indexed(self).context

    def xcom_push(self, key: str, value: Any) -> None:
        _indexed(self).xcoms.push(key, value)

    async def axcom_push(self, key: str, value: Any) -> None:
        self.xcom_push(key, value)

    def xcom_pull(self, task_ids: Any = None, dag_id: Any = None, key: Any = "return_value", *a: Any, **k: Any) -> Any:
        task_ids = _listed(task_ids)
        if self._is_own(task_ids, dag_id, *a, **k):
            return self._own_value(key, k)
        if call := self._call_that_has(task_ids, dag_id, *a, **k):
            return call.pull(self, task_ids, key, k)
        _indexed(self).note_read(TOOK_RUN)
        request = (task_ids, dag_id, key, *a)
        if k.get("map_indexes") == self.index:  # No other item will ask for this.
            return _parent(self).xcom_pull(*request, **k)
        return _indexed(self).pull(repr((request, k)), lambda: _parent(self).xcom_pull(*request, **k))

    async def axcom_pull(
        self, task_ids: Any = None, dag_id: Any = None, key: Any = "return_value", *a: Any, **k: Any
    ) -> Any:
        task_ids = _listed(task_ids)
        if self._is_own(task_ids, dag_id, *a, **k):
            return self._own_value(key, k)
        if self._call_that_has(task_ids, dag_id, *a, **k):
            return await asyncio.to_thread(lambda: self.xcom_pull(task_ids, dag_id, key, *a, **k))
        _indexed(self).note_read(TOOK_RUN)
        return await _parent(self).axcom_pull(task_ids, dag_id, key, *a, **k)

    def get_relevant_upstream_map_indexes(self, *args: Any, **kwargs: Any) -> Any:
        return _parent(self).get_relevant_upstream_map_indexes(*args, **kwargs)

    def get_first_reschedule_date(self, context: Any) -> Any:
        return _indexed(self).first_poke()

    @property
    def log_url(self) -> str:
        return _parent(self).log_url

    def _own_value(self, key: str, options: dict[str, Any]) -> Any:
        """What siblings have pushed is not there to read."""
        default, indexes = options.get("default"), options.get("map_indexes")
        value = _indexed(self).xcoms.pull(key, default)
        if isinstance(indexes, Iterable):
            return [value if index == self.map_index else default for index in indexes]
        return default if isinstance(indexes, int) and indexes != self.map_index else value

    def _call_that_has(self, task_ids: Any, dag_id: Any, *a: Any, **k: Any) -> Any:
        """Return this call of a step, if another step of its item is asked for."""
        call = step_call_of(self)
        return call if call and self._is_own(None, dag_id, *a, **k) and call.names_a_step(task_ids) else None

    def _is_own(self, task_ids: Any, dag_id: Any, include_prior_dates: bool = False, **more: Any) -> bool:
        return (
            task_ids in (None, self.task_id, self.task.task_id)
            and dag_id in (None, self.dag_id)
            and more.get("run_id") in (None, self.run_id)
            and not include_prior_dates
        )


class WatchedTaskInstance(IndexedTaskInstance):
    """That of an incremental task, which notices if an item reads what may differ between Dag runs."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name in _FLAGS and is_on_behalf_of_item():
            _indexed(self).note_read(_FLAGS[name])
        return object.__getattribute__(self, name)


def is_on_behalf_of_item() -> bool:
    """For a method that notices a read: say whether its caller's counts."""
    caller: Any = sys._getframe(2)
    if caller.f_globals.get("__name__", "").startswith(("taskiter_runner.", "pydantic.")):
        return False
    while caller is not None and not caller.f_code.co_qualname.startswith(_ONLY_LOOKING):
        caller = caller.f_back
    return caller is None


def instance_maker(
    parent: RuntimeTaskInstance, *, keeps_map_index: bool, is_watched: bool = False
) -> Callable[[InstanceOwner, Any], Any]:
    """Return a function from an indexed task and its operator to its ``ti``. Validation would take 50 times as long."""
    fields = parent.__dict__
    private = dict(parent.__pydantic_private__ or {})
    given = {*parent.model_fields_set, "index"}
    kind = WatchedTaskInstance if is_watched else IndexedTaskInstance

    def make(indexed: InstanceOwner, operator: Any) -> IndexedTaskInstance:
        ti = object.__new__(kind)
        own = {**fields, "task": operator, "index": indexed.index}
        if not keeps_map_index:
            own["map_index"] = indexed.index
        if (call := indexed.as_step) is not None:
            own.update(call.instance_fields(parent))
        _set(ti, "__dict__", own)
        _set(ti, "__pydantic_fields_set__", given.copy())
        _set(ti, "__pydantic_extra__", None)
        _set(ti, "__pydantic_private__", private.copy())
        _set(ti, "_indexed", indexed)
        _set(ti, "_parent", parent)
        return ti

    return make


def step_call_of(ti: Any) -> Any:
    """Return the `StepCall` whose task instance this is, or None."""
    return _indexed(ti).as_step if isinstance(ti, IndexedTaskInstance) else None


def will_retry(ti: RuntimeTaskInstance) -> bool:
    """Say whether the task has a try left."""
    return bool(ti._ti_context_from_server and ti._ti_context_from_server.should_retry)


def _listed(task_ids: Any) -> Any:
    """They may be a generator, and are read twice."""
    return list(task_ids) if isinstance(task_ids, Iterable) and not isinstance(task_ids, str) else task_ids


def _indexed(ti: Any) -> InstanceOwner:
    return ti._indexed  # type: ignore[no-any-return]


def _parent(ti: Any) -> RuntimeTaskInstance:
    return ti._parent  # type: ignore[no-any-return]
