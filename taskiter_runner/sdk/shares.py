"""What a spread task needs of the SDK: a mapped task built by hand, and edges moved from one task to another."""

from __future__ import annotations

from typing import Any, Self

from airflow.sdk import BaseOperator
from airflow.sdk.definitions.mappedoperator import MappedOperator
from airflow.sdk.execution_time.context import AssetStateStoreAccessors

from taskiter_runner.sdk.pattern import Pattern


class DisguisedMappedOperator(MappedOperator):
    """Has the wrapped operator's name and colours, and none of the flags with which a scheduler bypasses the worker."""

    @classmethod
    def like(
        cls, pattern: Pattern, task_id: str, operator_class: type[BaseOperator], fields: dict[str, Any], **over: Any
    ) -> Self:
        """Make the task and add it to its Dag. ``fields`` are serialized."""
        # Here, as tasks that are not spread import this module too, and must do without these.
        from airflow.sdk.definitions._internal.expandinput import DictOfListsExpandInput
        from airflow.sdk.definitions._internal.node import validate_key
        from airflow.sdk.definitions._internal.setup_teardown import SetupTeardownContext

        validate_key(task_id)  # A mapped task's constructor leaves a long id for the database to refuse.
        mapped = pattern.mapped
        same = ("dag", "task_group", "params", "start_date", "end_date", "ui_color", "ui_fgcolor", "task_type")
        node = cls(
            operator_class=operator_class,
            task_id=task_id,
            expand_input=DictOfListsExpandInput(over),
            expand_input_attr="expand_input",
            partial_kwargs=fields,
            disallow_kwargs_override=False,
            task_module=pattern.operator_class.__module__,
            operator_name=mapped.operator_name,
            operator_extra_links=(),
            template_ext=(),
            template_fields=(),
            template_fields_renderers={},
            is_empty=False,
            can_skip_downstream=False,
            start_from_trigger=False,
            start_trigger_args=None,
            **{name: getattr(mapped, name) for name in same},
        )
        if SetupTeardownContext.active:  # Airflow does this for unmapped tasks only.
            SetupTeardownContext.update_context_map(node)
        return node


def link(upstream: Any, downstream: Any) -> None:
    upstream.downstream_task_ids.add(downstream.task_id)
    downstream.upstream_task_ids.add(upstream.task_id)


def move_upstreams(old: Any, new: Any, *, keep: set[str]) -> None:
    """Make the edges that end at one task end at another, with their labels."""
    if not (moved := old.upstream_task_ids - keep):
        return
    dag = old.dag
    groups = [group for group in dag.task_group_dict.values() if old.task_id in group.downstream_task_ids]
    for source in (*map(dag.get_task, moved), *groups):
        source.downstream_task_ids.remove(old.task_id)
        source.downstream_task_ids.add(new.task_id)
    old.upstream_task_ids.difference_update(moved)
    new.upstream_task_ids.update(moved)
    for source_id in (*moved, *(group.downstream_join_id for group in groups)):
        if old.task_id in (labels := dag.edge_info.get(source_id, {})):
            labels[new.task_id] = labels.pop(old.task_id)


def hooks_of(node: BaseOperator) -> dict[str, Any]:
    return {"pre_execute": node._pre_execute_hook, "post_execute": node._post_execute_hook}


def offer_asset_state(context: Any, inlets: list[Any], outlets: list[Any]) -> None:
    """Airflow puts the store in the context only for the assets that the running task itself declares."""
    context["asset_state_store"] = AssetStateStoreAccessors(inlets, outlets)
