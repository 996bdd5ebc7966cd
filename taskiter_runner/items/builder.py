"""Making an item's operator and context. What is the same for all of them is worked out once, here."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import Any

from airflow.sdk.execution_time.context import OutletEventAccessors

from taskiter_runner.core.block import Slice
from taskiter_runner.items.context_reads import WatchedContext
from taskiter_runner.items.fingerprints import ItemFingerprints
from taskiter_runner.items.labels import Labels
from taskiter_runner.items.parent import Parent
from taskiter_runner.items.shared import Opened, SharedArguments
from taskiter_runner.items.state import IndexedStateStore, StateNames
from taskiter_runner.items.templates import Templates, settle
from taskiter_runner.sdk import pattern as patterns
from taskiter_runner.sdk.instance import InstanceOwner, instance_maker
from taskiter_runner.sdk.isolation import COPY, Copier, Copies, is_data, named, private_copy
from taskiter_runner.sdk.isolation.sharing import MOST_COPIED, MOST_COPIED_FOR_OPERATORS, SharedValueChanged, Sharing


class Builder:
    """Once it is made, any thread may use it."""

    def __init__(self, parent: Parent) -> None:
        self.parent = parent
        self.step = parent.step
        self._pattern = pattern = parent.recipe.pattern
        self._factory = patterns.OperatorFactory(pattern, parent.node, parent.item_fields)
        self.is_incremental = parent.whole.policy.incremental
        self._make_instance = instance_maker(
            parent.whole.ti, keeps_map_index=parent.is_in_mapped_group, is_watched=self.is_incremental
        )
        self._templates = Templates(parent.node)
        self._extensions = (*pattern.mapped.template_ext, *(pattern.operator_arguments.get("templates_exts") or ()))
        plain_uses = named.find_in(pattern.function, pattern.operator_class)
        self.sharing = Sharing(parent.name, self._on_refusal, plain_uses)
        self.refusal: SharedValueChanged | None = None
        """Set once an item has tried to change what all share. A worker process passes it on to the task."""
        self._pid = os.getpid()
        self._operator_arguments = self._share(
            pattern.operator_arguments, pattern.mapped.template_fields, MOST_COPIED_FOR_OPERATORS
        )
        # Not an operator's own arguments: its constructor expects to see the template.
        ahead = {
            name: self._templates.rendered_ahead(value, self._extensions, parent.context)
            for name, value in pattern.function_arguments.items()
        }
        self.function_arguments = self._share(ahead, ahead)
        self._params = self._share(parent.context["params"], ())
        self._defaults = self._share(pattern.defaults, ())
        self._shared = (self._operator_arguments, self.function_arguments, self._params, self._defaults)
        self._as_given = [large for shared in self._shared for large in shared.large] + self.sharing.holders
        self._templates.settled.update(self.sharing.originals)
        self.supplies = list(dict.fromkeys(supply for shared in self._shared for supply in shared.supplies))
        """The resources that every item takes."""
        self._label_template = pattern.base_arguments.get("map_index_template")
        self.labels = Labels(
            parent.shown_name,
            parent.policy.label,
            self._label_template and self._templates.environment.from_string(self._label_template),
            {**self._operator_arguments.values, **self.function_arguments.values},
        )
        self.fingerprints = ItemFingerprints(parent, self._shared)
        self.state_names = StateNames(parent.ti.try_number, self.fingerprints.inputs_digest)
        self.has_templates = self._operator_arguments.has_templates or self.function_arguments.has_templates
        """Whether a partial argument has to be rendered for each item."""

    def take_in(self, steps: Mapping[str, Builder], wiring: Mapping[str, Any]) -> None:
        """For a group's: make what its steps share part of what its items do. Both are by what a message calls them."""
        self.fingerprints.include({name: each.fingerprints for name, each in steps.items()}, wiring)
        self.state_names = StateNames(self.parent.ti.try_number, self.fingerprints.inputs_digest)
        for each in steps.values():
            each.state_names = self.state_names

    def partial_arguments(self) -> dict[str, Any]:
        """Return a copy, in which templates that differ from item to item are not rendered."""
        return self._operator_arguments.fresh() | self.function_arguments.fresh()

    def has_template(self, given: Slice) -> bool:
        if self.parent.recipe.group:  # As with .expand(), a group's own arguments are not rendered.
            return False
        arguments = given.arguments
        return any(self._templates.is_dynamic(arguments[name], self._extensions, set()) for name in given.literals)

    def is_template(self, value: Any) -> bool:
        return self._templates.is_dynamic(value, self._extensions, set())

    def make_context(self, task: InstanceOwner, given: Slice, opened: Opened | None, copies: Copies) -> Any:
        """Make a new operator, and the context around it."""
        arguments = self.sharing.copy_of_item(given.arguments, copies)
        operator = self.make_operator(arguments, opened, copies)
        context = self.context_around(task, operator)
        if "params" in arguments and not self._pattern.is_decorated:
            context["params"] = private_copy(patterns.params_of(operator, context))
        return context

    def stand_in(self) -> Any:
        """Return an operator with the task's fields and callbacks, for an item that has none of its own."""
        operator = copy.copy(self.parent.node)
        vars(operator).update(private_copy(self.parent.item_fields), task_id=self.parent.name, on_kill=lambda: None)
        return operator

    def context_around(self, task: InstanceOwner, operator: Any) -> Any:
        context = self.parent.context.copy()
        context["task"] = operator
        context["ti"] = context["task_instance"] = self._make_instance(task, operator)
        context["params"] = self._params.fresh()
        context["inlets"], context["outlets"] = operator.inlets, operator.outlets
        context["outlet_events"] = OutletEventAccessors()
        context["task_state_store"] = IndexedStateStore(context["task_state_store"], task)
        context["task_reschedule_count"] = task.reschedules
        context["map_index_template"] = self._label_template
        return WatchedContext(context, task.note_read) if self.is_incremental else context

    def render(self, given: Slice, context: Any, opened: Opened | None, copies: Copies) -> list[Any]:
        """Render the context's operator, and return the values of the fields that had anything to render."""
        operator, templates = context["task"], self._templates
        settled: set[int] = set(map(id, opened.values())) if opened else set()
        for name, value in given.arguments.items():
            if name not in given.literals:  # Its copy holds the very same strings.
                settle(value, settled)
        extensions = tuple(operator.template_ext)
        all_fields = patterns.renders_its_own_way(operator.__class__)
        values, fields = {}, []
        for field in operator.template_fields:
            if field not in values:
                value = values[field] = getattr(operator, field)  # Alive, for its id's sake.
                if templates.is_dynamic(value, extensions, settled) or _is_code(value, opened) or all_fields:
                    fields.append(field)
        if not fields:
            return []
        templates.render(operator, fields, context, settled)
        if operator.start_from_trigger and (start := operator.start_trigger_args) and start.trigger_kwargs:
            for field in start.trigger_kwargs.keys() & fields:
                start.trigger_kwargs[field] = operator.render_template(
                    start.trigger_kwargs[field], context, templates.environment, settled
                )
        rendered = [getattr(operator, field) for field in fields]
        return self._with_originals(rendered, copies) if self._as_given or self.sharing.originals else rendered

    def _with_originals(self, rendered: list[Any], copies: Copies) -> Any:
        """A fingerprint is of what was given, and knows a large value by its id."""
        originals = {id(copies[id(each)]): each for each in self._as_given if id(each) in copies}

        def original(part: Any) -> Any:
            found = originals.get(id(part), self.sharing.originals.get(id(part), COPY))
            return found if found is not COPY or is_data(part.__class__) else part

        return Copier(original).copy(rendered)

    def check_shared_values(self) -> None:
        self.sharing.check()

    def _on_refusal(self, error: SharedValueChanged) -> None:
        self.refusal = self.refusal or error
        if os.getpid() == self._pid:
            self.parent.stop.set(error)

    def _share(self, values: Any, templated: Any, most_copied: int = MOST_COPIED) -> SharedArguments:
        context, supply_of = self.parent.context, self.parent.resources.supply_of
        return SharedArguments(
            values, templated, self._templates, self._extensions, context, supply_of, self.sharing, most_copied
        )

    def make_operator(
        self, arguments: dict[str, Any], opened: Opened | None = None, copies: Copies | None = None
    ) -> Any:
        shared = self._operator_arguments.fresh(opened, copies)
        if self._defaults.values:
            shared["default_args"] = self._defaults.fresh(opened, copies)
        return self._factory.make(shared, self.function_arguments.fresh(opened, copies), arguments)


def _is_code(value: Any, opened: Opened | None) -> bool:
    """Airflow calls a templated field that is callable. A resource, such as a model, may just happen to be."""
    return callable(value) and not (opened and any(value is each for each in opened.values()))
