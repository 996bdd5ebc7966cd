"""
The nodes of a spread task ``t``: ``[t__across] >> t__shares >> t``.

Users hold only ``t``, the collector. What leads to it, and what says how its items are run, is passed on to the shares.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from airflow.sdk import BaseOperator, TriggerRule, XComArg

from taskiter_runner.core.stop import Stopped
from taskiter_runner.define import templated
from taskiter_runner.define.operator import IteratedOperator
from taskiter_runner.items.recipe import Recipe
from taskiter_runner.sdk import node as nodes
from taskiter_runner.sdk import shares as sdk
from taskiter_runner.sdk.constructor import BASE_PARAMETERS
from taskiter_runner.sdk.isolation import private_copy
from taskiter_runner.sdk.xcom_args import Reference
from taskiter_runner.task.spread import across as acrosses

if TYPE_CHECKING:
    from taskiter_runner.sdk.pattern import Pattern
    from taskiter_runner.task.conclude import Conclusion
    from taskiter_runner.task.job import Job

# The tasks beside the shares run no item, and have these values whatever the Dag says.
_ONLY_FOR_SHARES: dict[str, Any] = {
    "pool": "default_pool",
    "pool_slots": 1,
    "max_active_tis_per_dag": None,
    "max_active_tis_per_dagrun": None,
    "retry_policy": None,
}
# They do run where the shares run, since they need the same Dag file and this package.
_WHERE_AND_HOW = (
    *("owner", "queue", "executor", "executor_config", "run_as_user", "priority_weight", "weight_rule"),
    *("retries", "retry_delay", "retry_exponential_backoff", "max_retry_delay", "execution_timeout"),
    *("on_failure_callback", "on_retry_callback", "email", "email_on_failure", "email_on_retry"),
)
_FOR_ITEMS = ("on_execute_callback", "on_success_callback", "on_skipped_callback")
_NOT_FROM_DEFAULTS: dict[str, Any] = dict.fromkeys(
    (*_FOR_ITEMS, "inlets", "outlets", "pre_execute", "post_execute", "map_index_template")
)
_FLAGS = ("is_setup", "is_teardown", "on_failure_fail_dagrun")
_FOR_SHARES = frozenset(
    (
        *_ONLY_FOR_SHARES,
        *_WHERE_AND_HOW,
        *_FLAGS,
        *("trigger_rule", "resources", "inlets"),
        *("depends_on_past", "ignore_first_depends_on_past", "wait_for_past_depends_before_skipping"),
        *_FOR_ITEMS,
        *("allow_nested_operators", "render_template_as_native_obj", "logger_name"),
    )
)


class Collector(IteratedOperator):
    """Has the user's task id, the result, the outlets and the downstream tasks."""

    shallow_copy_attrs = (*IteratedOperator.shallow_copy_attrs, "across")

    across: int | Reference

    @classmethod
    def spread(cls, recipe: Recipe, across: Any) -> Self:
        """Make the nodes and add them to their Dag."""
        mapped = recipe.pattern.mapped
        if group := mapped.get_closest_mapped_task_group():
            raise TypeError(
                f"{mapped.task_id} can't be spread inside the mapped task group {group.group_id}, as Airflow can't map "
                "a task there. Use .iterate() without .spread(): each instance of the group runs on its own anyway"
            )
        if source := recipe.inputs.source:
            raise TypeError(
                f"{mapped.task_id} can't be spread over {source.of}, as shares are cut from an input of known length. "
                "Use .iterate() without .spread(), or spread a task over the result of one that iterates the source"
            )
        if mapped.dag is None:
            raise ValueError(f"{mapped.task_id} can't be spread outside a Dag; define it inside one, or pass dag=")
        if not isinstance(across, Reference):
            across = acrosses.checked(across, mapped.task_id)
        templated.check_for_shares(recipe)
        node = cls.made_of(recipe)
        numbers = (
            AcrossOperator.of(recipe, across).output if isinstance(across, Reference) else acrosses.numbers(across)
        )
        shares = Shares.like(recipe.pattern, node.shares_id, ShareOperator, _fields_of_shares(node), share=numbers)
        sdk.link(shares, node)
        XComArg.apply_upstream_relationship(shares, node.taken)
        vars(node).update(_ONLY_FOR_SHARES, across=across)
        node.settle()
        return node

    @property
    def shares_id(self) -> str:
        return self.task_id + acrosses.SHARES_SUFFIX

    @property
    def _shares(self) -> Any:
        return self.dag.get_task(self.shares_id)

    def settle(self) -> None:
        """Put right what Airflow has just done to this task's edges or flags."""
        shares = self._shares
        sdk.move_upstreams(self, shares, keep={self.shares_id})
        # The second waits for all shares even when one has failed, and otherwise ends as the first would.
        must_be_plain = self.dag.fail_fast or self.is_setup
        vars(self)["trigger_rule"] = TriggerRule.ALL_SUCCESS if must_be_plain else TriggerRule.ALL_DONE_MIN_ONE_SUCCESS
        for teardown in (task for task in self.downstream_list if self.is_setup and task.is_teardown):
            sdk.link(shares, teardown)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _FOR_SHARES and "across" in vars(self) and self.dag.task_dict.get(self.task_id) is self:
            if self.dag.last_loaded is None:  # After that come cluster policies, which visit the shares themselves.
                self._shares.partial_kwargs[name] = copy.copy(getattr(self, name))
                vars(self).update(_ONLY_FOR_SHARES)
                if name in _WHERE_AND_HOW and isinstance(self.across, Reference):
                    setattr(self.dag.get_task(self.task_id + acrosses.ACROSS_SUFFIX), name, copy.copy(value))
            self.settle()

    def _pattern_in_force(self) -> Pattern:
        """A policy visits the shares too. Where it changed a field on both, the change made here stands."""
        pattern, shares = self.recipe.pattern, self.dag.task_dict.get(self.shares_id)
        if isinstance(shares, Shares) and shares.after_policies is not None:
            pattern = pattern.with_partial_arguments(shares.after_policies)
        return self._with_fields_assigned(pattern)

    def _run(self, job: Job) -> Conclusion:
        from taskiter_runner.task.collect import collect
        from taskiter_runner.task.spread.join import SharesFailed

        try:
            return collect(job, acrosses.resolved(self.across, job.name, job.context))
        except SharesFailed:
            self.on_failure_callback, self.email = [], None  # The shares have raised the alarm.
            raise
        except Stopped:
            assert job.stop.cause is not None
            raise job.stop.cause from None


class Shares(sdk.DisguisedMappedOperator):
    """To the scheduler, a task that is mapped over the shares' numbers. It holds nothing of the recipe."""

    after_policies: dict[str, Any] | None = None
    """The operator's own partial arguments, as cluster policies have left them."""

    @property
    def _collector(self) -> Collector:
        collector = self.get_dag().get_task(self.task_id.removesuffix(acrosses.SHARES_SUFFIX))  # type: ignore[union-attr]
        assert isinstance(collector, Collector)
        return collector

    @contextmanager
    def facing_policy(self) -> Iterator[None]:
        """Meanwhile, it has the operator's class and partial arguments, as after ``.expand()``."""
        pattern = self._collector.recipe.pattern
        shown = private_copy(pattern.partial_arguments) if self.after_policies is None else self.after_policies
        self.partial_kwargs.update(shown)
        self.operator_class = pattern.operator_class
        if pattern.is_decorated:
            vars(self)["python_callable"] = pattern.function
        try:
            yield
        finally:
            vars(self).pop("python_callable", None)
            self.operator_class = ShareOperator
            names = [name for name in self.partial_kwargs if name not in BASE_PARAMETERS and name not in _FLAGS]
            self.after_policies = {name: self.partial_kwargs.pop(name) for name in names}

    def prepare_for_execution(self) -> Any:
        collector = self._collector
        node = self.unmap(
            {
                **sdk.hooks_of(collector),
                **{name: getattr(collector, name) for name in ("outlets", "do_xcom_push", "multiple_outputs")},
                "map_index_template": None,
            }
        )
        assert isinstance(node, ShareOperator)
        node.across = collector.across
        node.stand_for(collector.recipe_in_force())
        node.returns_dag_result = False
        running = node.prepare_for_execution()
        running._item_fields = _fields_of_items(running, collector)
        running.outlets = []  # The items have them by now, and the collector emits their events.
        return running


class ShareOperator(IteratedOperator):
    """What an instance of `Shares` becomes on its worker."""

    across: int | Reference

    def job_for(self, context: Any) -> Job:
        from taskiter_runner.task.spread.share import Share

        job = super().job_for(context)
        if outlets := job.item_fields.get("outlets"):
            sdk.offer_asset_state(job.context, self.inlets, outlets)
        share = Share(job.ti.map_index, acrosses.resolved(self.across, job.name, job.context))
        return replace(job, share=share)


class AcrossOperator(BaseOperator):
    """Turns an upstream's number into a list of that length, which is what Airflow can map over."""

    custom_operator_name = "spread"
    shallow_copy_attrs = ("across",)

    across: Reference

    @classmethod
    def of(cls, recipe: Recipe, across: Reference) -> Self:
        given = nodes.arguments_for(recipe.pattern)
        kept = (*_WHERE_AND_HOW, "dag", "task_group", "params", "start_date", "end_date")
        node = cls(
            task_id=given["task_id"] + acrosses.ACROSS_SUFFIX,
            **{name: given[name] for name in kept if name in given},
            **_ONLY_FOR_SHARES,
            **_NOT_FROM_DEFAULTS,
            trigger_rule=TriggerRule.ALL_SUCCESS,
            do_xcom_push=True,
            multiple_outputs=False,
        )
        XComArg.apply_upstream_relationship(node, across)
        node.across = across
        return node

    @property
    def _name(self) -> str:
        return self.task_id.removesuffix(acrosses.ACROSS_SUFFIX)

    def execute(self, context: Any) -> list[int]:
        return acrosses.numbers(acrosses.resolved(self.across, self._name, context))


def _fields_of_items(share: ShareOperator, collector: Collector) -> dict[str, Any]:
    """Each of the two has the last word on the fields that are its concern."""
    of_collector = nodes.changed_base_fields(collector, collector.recipe.pattern)
    return {name: value for name, value in of_collector.items() if name not in _FOR_SHARES} | {
        name: value for name, value in share._item_fields.items() if name in _FOR_SHARES or name in _NOT_FROM_DEFAULTS
    }


def _fields_of_shares(collector: Collector) -> dict[str, Any]:
    given = collector.recipe.pattern.base_arguments
    fields = {name: value for name, value in given.items() if name in _FOR_SHARES}
    fields |= {name: True for name in _FLAGS if getattr(collector, name)}
    if collector.depends_on_past:  # On the past of the whole task, which is the collector's.
        fields |= {"depends_on_past": True, "wait_for_downstream": True}
    if shown := given.get("task_display_name"):
        fields["task_display_name"] = f"{shown} (shares)"
    return fields
