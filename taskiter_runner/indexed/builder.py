"""Turning items into indexed tasks. What is the same for all of them is worked out once, here."""

from __future__ import annotations

import copy
import logging
from typing import Any

from airflow.sdk.execution_time.context import OutletEventAccessors

from taskiter_runner import fingerprint
from taskiter_runner.fingerprint import Canon
from taskiter_runner.indexed.function import Call, FunctionTask
from taskiter_runner.indexed.isolation import MOST_COPIED, private_copy
from taskiter_runner.indexed.labels import Labels, describe
from taskiter_runner.indexed.shared import SharedArguments
from taskiter_runner.indexed.state import IndexedStateStore
from taskiter_runner.indexed.task import IndexedTask
from taskiter_runner.indexed.templates import Templates, settle
from taskiter_runner.inputs.items import Item
from taskiter_runner.job import Job
from taskiter_runner.sdk import pattern as patterns
from taskiter_runner.sdk.instance import instance_maker

log = logging.getLogger("taskiter")

_MOST_SHAPES = 256


class SharedValueChanged(RuntimeError):
    pass


class Builder:
    """Once it is made, any thread may use it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._pattern = pattern = job.recipe.pattern
        self._factory = patterns.OperatorFactory(pattern, job.node, job.item_fields)
        self._make_instance = instance_maker(job.ti, keeps_map_index=job.is_in_mapped_group)
        self._templates = Templates(job.node)
        self._extensions = (*pattern.mapped.template_ext, *(pattern.operator_arguments.get("templates_exts") or ()))
        self._operator_arguments = self._share(pattern.operator_arguments, pattern.mapped.template_fields)
        # Not an operator's own arguments: its constructor expects to see the template.
        ahead = {
            name: self._templates.rendered_ahead(value, self._extensions, job.context)
            for name, value in pattern.function_arguments.items()
        }
        self.function_arguments = self._share(ahead, ahead)
        self._params = self._share(job.context["params"], ())
        self._defaults = self._share(pattern.defaults, ())
        self._shared = (self._operator_arguments, self.function_arguments, self._params, self._defaults)
        self._guards = [guard for shared in self._shared for guard in shared.guards]
        self._label_template = pattern.base_arguments.get("map_index_template")
        self.labels = Labels(
            job.shown_name,
            job.policy.label,
            self._label_template and self._templates.environment.from_string(self._label_template),
            {**self._operator_arguments.values, **self.function_arguments.values},
        )
        self._warned: set[str] = set()
        self._takes_fingerprints = True
        self._item_canon, self._shared_canon = (
            Canon(callables, on_read=job.stop.check, on_unreadable=self._warn_unreadable)
            for callables in ("name", "ignored")
        )
        self.inputs_digest = self._digest_shared_inputs()
        """Covers what all indexes share. None if something in it has no fingerprint."""
        has_templates = self._operator_arguments.has_templates or self.function_arguments.has_templates
        self._calls: dict[tuple[str, ...], Call | None] | None = (
            {} if pattern.is_plain_task and not has_templates else None
        )

    def task_for(self, item: Item) -> IndexedTask:
        """Return a task that is yet to be prepared."""
        return FunctionTask(self, item, call) if (call := self.call_for(item)) else IndexedTask(self, item)

    def call_for(self, item: Item) -> Call | None:
        """Return how to call the function directly, if that gives for this item what its operator would."""
        if (calls := self._calls) is None or item.error is not None:
            return None
        arguments = item.arguments
        for name in item.literals:
            if self._templates.is_dynamic(arguments[name], self._extensions, set()):
                return None
        shape = tuple(arguments)
        if shape not in calls and len(calls) < _MOST_SHAPES:
            calls[shape] = self._first_call(item)
        return calls.get(shape)

    def make_context(self, task: IndexedTask) -> Any:
        """Make a new operator, and the context around it."""
        arguments = private_copy(task.item.arguments)
        operator = self._make_operator(arguments)
        context = self.context_around(task, operator)
        if "params" in arguments and not self._pattern.is_decorated:
            context["params"] = private_copy(patterns.params_of(operator, context))
        return context

    def stand_in(self) -> Any:
        """Return an operator with the task's fields and callbacks, for an item that has none of its own."""
        operator = copy.copy(self.job.node)
        vars(operator).update(private_copy(self.job.item_fields), task_id=self.job.name, on_kill=lambda: None)
        return operator

    def context_around(self, task: IndexedTask, operator: Any) -> Any:
        context = self.job.context.copy()
        context["task"] = operator
        context["ti"] = context["task_instance"] = self._make_instance(task, operator)
        context["params"] = self._params.fresh()
        context["inlets"], context["outlets"] = operator.inlets, operator.outlets
        context["outlet_events"] = OutletEventAccessors()
        context["task_state_store"] = IndexedStateStore(context["task_state_store"], task.index)
        context["task_reschedule_count"] = task.reschedules
        context["map_index_template"] = self._label_template
        return context

    def render(self, item: Item, context: Any) -> list[Any]:
        """Render the context's operator, and return the values of the fields that had anything to render."""
        operator, templates = context["task"], self._templates
        settled: set[int] = set()
        for name, value in item.arguments.items():
            if name not in item.literals:  # Its copy holds the very same strings.
                settle(value, settled)
        extensions = tuple(operator.template_ext)
        all_fields = patterns.renders_its_own_way(operator.__class__)
        values = {field: getattr(operator, field) for field in operator.template_fields}  # Alive, for their ids' sake.
        fields = [
            field
            for field, value in values.items()
            if templates.is_dynamic(value, extensions, settled) or callable(value) or all_fields
        ]
        if not fields:
            return []
        patterns.render(operator, fields, context, templates.environment, settled)
        if operator.start_from_trigger and (start := operator.start_trigger_args) and start.trigger_kwargs:
            for field in start.trigger_kwargs.keys() & fields:
                start.trigger_kwargs[field] = operator.render_template(
                    start.trigger_kwargs[field], context, templates.environment, settled
                )
        return [getattr(operator, field) for field in fields]

    def fingerprint(self, item: Item, rendered: list[Any] | None) -> int:
        if self.inputs_digest is None or not self._takes_fingerprints:
            return fingerprint.NONE
        try:
            text = self._item_canon.text(item.arguments)
            return fingerprint.of_text(text + self._shared_canon.text(rendered) if rendered else text)
        except Exception as error:
            self._warn_once("item", f"Items such as {self.labels.name(item.index, None)}", error)
            return fingerprint.NONE

    def take_no_fingerprints(self) -> None:
        """For a worker process, where pickling may have changed how an item reads."""
        self._takes_fingerprints = False

    def code_digest(self) -> str:
        arguments = [*self._operator_arguments.values.values(), *self.function_arguments.values.values()]
        code = [self._pattern.operator_class, self._pattern.function, *filter(callable, arguments)]
        return Canon("code", lenient=True).digest(code)

    def check_shared_values(self) -> None:
        for guard in self._guards:
            if guard.has_changed():
                raise SharedValueChanged(
                    f"an item of {self.job.name} changed {guard.name}, which all items share because it holds more "
                    f"than {MOST_COPIED} values; change a copy of it. No result of this try is kept"
                )

    def _share(self, values: Any, templated: Any) -> SharedArguments:
        return SharedArguments(values, templated, self._templates, self._extensions, self.job.context)

    def _make_operator(self, arguments: dict[str, Any]) -> Any:
        shared = self._operator_arguments.fresh()
        if self._defaults.values:
            shared["default_args"] = self._defaults.fresh()
        return self._factory.make(shared, self.function_arguments.fresh(), arguments)

    def _first_call(self, item: Item) -> Call | None:
        names = {*self.function_arguments.values, *item.arguments}
        try:
            operator = self._make_operator(dict(item.arguments))
        except Exception:  # The general path raises it again, for each of these items.
            return None
        return Call(operator, self.job.context.keys()) if Call.fits(operator, names) else None

    def _digest_shared_inputs(self) -> str | None:
        canon, node = self._shared_canon, self.job.node
        canon.is_remembering = True  # A lazy or large value may also be part of each item's rendered fields.
        try:
            for guard in self._guards:
                canon.remember(guard.value)
            values = [_without_code(shared.values) for shared in self._shared]
            stored = (node.do_xcom_push, node.multiple_outputs)
            return canon.digest([values, stored, self.job.policy.revision])
        except Exception as error:
            self._warn_once("shared", f"The partial arguments of {self.job.name}", error)
            return None
        finally:
            canon.is_remembering = False

    def _warn_unreadable(self, error: BaseException) -> None:
        if "unreadable" not in self._warned:
            self._warned.add("unreadable")
            log.warning("An upstream value can't be read, so checkpoints won't notice its change: %s", describe(error))

    def _warn_once(self, topic: str, subject: str, error: BaseException) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s can't be fingerprinted (%s), so a retry runs them again", subject, describe(error))


def _without_code(arguments: dict[str, Any]) -> dict[str, Any]:
    """Adding a callable argument is a change of code, like editing one."""
    return {name: value for name, value in arguments.items() if isinstance(value, type) or not callable(value)}
