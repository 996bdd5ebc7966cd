"""What makes the calls of each step in one try. A task that is no group is its own one step."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from typing import Any

from airflow.sdk import XComArg

from taskiter_runner.core.graph import Graph, Node
from taskiter_runner.core.policy import ItemPolicy
from taskiter_runner.inputs import upstreams
from taskiter_runner.inputs.fingerprinter import Fingerprinter
from taskiter_runner.inputs.items import Product, Rows
from taskiter_runner.inputs.step_values import Known, OfItem, StepOutput, StepValue, leaves_in, with_leaves
from taskiter_runner.items import context_reads
from taskiter_runner.items.builder import Builder
from taskiter_runner.items.factory import TaskFactory
from taskiter_runner.items.parent import Parent
from taskiter_runner.items.recipe import Group, Step
from taskiter_runner.items.steps import StepPlan, reference_for
from taskiter_runner.sdk.node import references_in
from taskiter_runner.sdk.pattern import Pattern
from taskiter_runner.storage.results.format import Conditions
from taskiter_runner.task import listing_call
from taskiter_runner.task.children import steps_behind
from taskiter_runner.task.job import Job
from taskiter_runner.task.step_digests import read_by, rendered_for_no_item, texts_in, wiring_of

_NAMES_AN_INDEX = re.compile(r"\.(?:map_)?index\b").search


class Steps:
    """For the task, and for a worker process that has parsed the Dag file itself."""

    def __init__(self, job: Job) -> None:
        self.builder = Builder(job)
        """That of whole items."""
        self.factories: list[TaskFactory] = []
        """By the numbers that slices have: the steps, and then the calls that list the inputs of those that iterate."""
        self.graph: Graph | None = None
        self.uses_index = False
        """Whether a step's template may depend on where its item stands."""
        self._job = job
        self._whole = [self.builder.fingerprints.inputs_digest]
        self._of_steps: dict[str, str | None] = {}
        if job.recipe.group is None:
            self.factories.append(TaskFactory(self.builder))
        else:
            self._add_steps_of(job.recipe.group)

    @property
    def in_processes(self) -> dict[int, TaskFactory]:
        numbered = enumerate(self.factories)
        return {number: each for number, each in numbered if each.builder.parent.policy.run_in == "process"}

    def conditions(self, key: str) -> Conditions:
        return Conditions(key, _joined(self._whole), self._of_steps, context_reads.values_for(self._job.context))

    def check_shared_values(self) -> None:
        for factory in self.factories:
            factory.builder.check_shared_values()

    def _add_steps_of(self, group: Group) -> None:
        job, stored = self._job, [bool(step.field("do_xcom_push")) for step in group.steps]
        self._rendered: list[list[Any]] = []
        self._known: dict[int, Known] = {}
        splits = [self._split(parent.recipe.pattern) for parent in job.steps]
        inputs = {
            at: self._with_own_references(parent.recipe.inputs)
            for at, parent in enumerate(job.steps)
            if group.steps[at].iterates
        }
        listings = {at: self._split(listing_call.pattern_for(each, splits[at][0])) for at, each in inputs.items()}
        taken = [
            [own, *([listings[at][1], inputs[at].value] if at in inputs else [])] for at, (_, own) in enumerate(splits)
        ]
        self.graph = graph = _graph_of(job, group, taken, stored)
        in_memory = frozenset(at for at, is_stored in enumerate(stored) if not is_stored)
        called_once = {at for at, step in enumerate(group.steps) if _is_called_once(step, job.steps[at].policy)}
        plans = [
            StepPlan(job, graph, at, retries=step.field("retries") or 0, in_memory=in_memory, called_once=called_once)
            for at, step in enumerate(group.steps)
        ]
        for plan, parent, step, split in zip(plans, job.steps, group.steps, splits, strict=True):
            has_source = parent.recipe.inputs.source is not None
            plan = replace(plan, outlets=step.field("outlets"), iterates=step.iterates, has_source=has_source)
            self._add(parent, plan, *split)
        for at, split in listings.items():
            parent, policy = job.steps[at], job.steps[at].policy
            policy = ItemPolicy(
                **{name: getattr(policy, name) for name in ("retries", "retry_delay", "retry_on", "timeout")}
            )
            parent = replace(parent, recipe=replace(parent.recipe, policy=policy, concurrency=None), item_fields={})
            self._add(parent, replace(plans[at], lists_input=True), *split)
        builders = [factory.builder for factory in self.factories]
        names = [f"the step {step.name}" for step in group.steps] + [
            f"the input of {group.steps[at].name}" for at in inputs
        ]
        wiring = {
            f"the step {step.name}": wiring_of(step, node, parent.recipe.pattern, own)
            for step, node, parent, own in zip(group.steps, graph.nodes, job.steps, taken, strict=True)
        }
        wiring |= {f"a template of {name}": each for name, each in zip(names, self._rendered, strict=True)}
        wiring["a partial argument of the group"] = Fingerprinter("name", lenient=True).digest(group.partial_arguments)
        self.builder.take_in(
            dict(zip(names, builders, strict=True)), wiring | {"the step that is returned": group.result}
        )
        digests = self.builder.fingerprints.shared_digests
        self._whole += [
            digests.get("a partial argument of the group"),
            "" if group.result is None else names[group.result],
        ]
        for at, step in enumerate(group.steps):
            own = [number for number, name in enumerate(names) if number == at or name == f"the input of {step.name}"]
            parts = [builders[number].fingerprints.inputs_digest for number in own]
            parts += [digests.get(names[at]), *(digests.get(f"a template of {names[number]}") for number in own)]
            # Its wiring has other steps by their positions.
            self._of_steps[step.name] = _joined([*parts, *(names[parent] for parent in graph.nodes[at].parents)])

    def _add(self, parent: Parent, plan: StepPlan, pattern: Pattern, taken: dict[str, Any]) -> None:
        plan = replace(plan, taken=taken, late=set(), owned=_owned(plan, taken))
        builder = Builder(replace(parent, recipe=replace(parent.recipe, pattern=pattern), step=plan))
        plan.late.update(name for name, value in taken.items() if _is_late(value, builder))
        if plan.late and parent.policy.batch_size:
            raise TypeError(
                f"the step {plan.name} has batch_size, so its argument {min(plan.late)!r} can't hold a template or "
                ".map() beside an item's value; make that value in an earlier step"
            )
        written = [
            pattern.partial_arguments if builder.has_templates else (),
            {name: taken[name] for name in plan.late},
        ]
        written += [] if plan.lists_input else [parent.recipe.inputs.value]
        texts, files = texts_in(written), tuple(pattern.mapped.template_ext)
        templates = sorted({text for text in texts if "{{" in text or "{%" in text or text.endswith(files)})
        self.uses_index |= any(_NAMES_AN_INDEX(text) or text.endswith(files) for text in templates)
        rendered: list[Any] = [rendered_for_no_item(text, parent) for text in templates]
        if builder.is_incremental:
            rendered += [read_by(text, parent, [node.task_id for node in plan.graph.nodes]) for text in templates]
        self._rendered.append(rendered)
        self.factories.append(TaskFactory(builder))

    def _split(self, pattern: Pattern) -> tuple[Pattern, dict[str, Any]]:
        """Return it with only what all items share, and its other arguments."""
        arguments = pattern.function_arguments if pattern.is_decorated else pattern.given_arguments
        own = {name: value for name, value in arguments.items() if any(map(self._is_of_item, leaves_in(value)))}
        return pattern.without_arguments(own), with_leaves(own, self._own_reference)

    def _is_of_item(self, leaf: Any) -> bool:
        is_of_a_step = isinstance(leaf, StepOutput) and leaf.operator.task_id == self._job.name
        return is_of_a_step or isinstance(leaf, OfItem)

    def _own_reference(self, leaf: Any) -> Any:
        """Return one that needs no request, and that a worker process can be sent."""
        if isinstance(leaf, OfItem | Known):
            return leaf
        if self._is_of_item(leaf):
            return reference_for(leaf, self._job.name, self._job.recipe.group)
        if id(leaf) not in self._known:
            self._known[id(leaf)] = Known(upstreams.resolve(leaf, self._job.context))
        return self._known[id(leaf)]

    def _with_own_references(self, inputs: Product | Rows) -> Product | Rows:
        return replace(inputs, value=with_leaves(inputs.value, self._own_reference))


def _graph_of(job: Job, group: Group, taken: list[Any], stored: list[bool]) -> Graph:
    steps, task_ids = group.steps, [step.node.task_id for step in group.steps]
    parents = [tuple(at for at, each in enumerate(task_ids) if each in step.node.upstream_task_ids) for step in steps]
    needs = [
        tuple(sorted({each.step for each in leaves_in(own) if isinstance(each, StepValue) and not stored[each.step]}))
        for own in taken
    ]
    nodes = [
        Node(
            step.name,
            task_ids[at],
            parents[at],
            tuple(other for other, own in enumerate(parents) if at in own),
            str(getattr(rule := step.field("trigger_rule"), "value", rule)),
            step.outside,
            needs[at],
            tuple(other for other, own in enumerate(needs) if at in own),
            not {each.step for each in leaves_in(taken[at]) if isinstance(each, StepValue)}.issuperset(parents[at]),
        )
        for at, step in enumerate(steps)
    ]
    for at, node in enumerate(nodes):
        child = nodes[node.children[0]] if len(node.children) == 1 else None
        if child and child.parents == (at,) and child.rule == "all_success" and set(child.needs) <= {at}:
            nodes[at] = replace(node, only_child=node.children[0])
    children = job.node.dag.get_task(job.name).downstream_list
    outside = {at for child in children for at in steps_behind(child, job.name, group) or ()}
    return Graph(tuple(nodes), group.result, tuple(sorted(outside)))


def _joined(digests: list[str | None]) -> str | None:
    return None if None in digests else Fingerprinter("name").digest(digests)


def _is_called_once(step: Step, policy: ItemPolicy) -> bool:
    return not (
        step.field("retries") or step.iterates or policy.retries or policy.adaptive or policy.split_failed_batches
    )


def _owned(plan: StepPlan, taken: dict[str, Any]) -> set[str]:
    givers = Counter(leaf.step for leaf in leaves_in(taken) if isinstance(leaf, StepValue))
    return {
        name
        for name, value in taken.items()
        if isinstance(value, StepValue) and givers[value.step] == 1 and plan.is_read_once(value.step)
    }


def _is_late(value: Any, builder: Builder) -> bool:
    if any(isinstance(each, XComArg) and not isinstance(each, OfItem) for each in references_in(value)):
        return True
    return builder.is_template(with_leaves(value, lambda _: None))
