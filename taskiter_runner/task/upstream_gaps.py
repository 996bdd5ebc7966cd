"""Why a key may be missing from an incremental task's input although it has not been removed."""

from __future__ import annotations

from typing import Any, NamedTuple

from airflow.sdk import XComArg

from taskiter_runner.core.keys import identity_of, is_policy_key
from taskiter_runner.inputs.calls import outputs_in
from taskiter_runner.items.parent import Parent
from taskiter_runner.sdk import other_runs
from taskiter_runner.sdk.shapes import is_iterated
from taskiter_runner.storage.results.entries import Entries
from taskiter_runner.storage.results.fetching import accounts_of, fetch_for
from taskiter_runner.storage.results.pulling import runners_of


class Gaps(NamedTuple):
    cut: str | None = None
    """Why the input counts as not read to its end."""
    unnamed: str | None = None
    """Which failure may have left out any key."""
    keys: frozenset[str] = frozenset()
    """The identities of those whose items have failed upstream."""


def of(parent: Parent) -> Gaps:
    ti, recipe = parent.ti, parent.recipe
    givers = {task.task_id: task for task, _ in XComArg.iter_xcom_references(outputs_in([recipe.inputs.value]))}
    if recipe.inputs.source:  # It may pull from any task that it follows.
        givers = {task.task_id: task for task in parent.node.dag.get_task(parent.name).upstream_list} | givers
    before: dict[str, Any] = givers | {
        each.task_id: each for task in givers.values() for each in task.get_flat_relatives(True)
    }
    states = other_runs.task_states(ti.dag_id, before, ti.run_id).get(ti.run_id, {}) if before else {}
    for name, state in states.items():
        is_filter = state in ("skipped", "removed") and name not in givers  # As an instance of a mapped task may be.
        is_giver = name in givers or name.rpartition("_")[0] in givers
        if state in ("failed", "upstream_failed") or (is_giver and state != "success" and not is_filter):
            return Gaps(cut=f"the upstream task {name} has not succeeded")
    keys, unnamed, passes_keys = set[str](), None, {node.task_id for node in recipe.key_givers}
    for node in filter(is_iterated, before.values()):
        if node.recipe.policy.max_items:
            return Gaps(cut=f"the upstream task {node.task_id} has max_items")
        for key in _failed_keys(node, ti):
            if not (is_policy_key(key) and node.task_id in passes_keys):
                unnamed = f"items of the upstream task {node.task_id} have failed"
                break
            keys.add(identity_of(key))
    return Gaps(None, unnamed, frozenset(keys))


def _failed_keys(node: Any, ti: Any) -> list[Any]:
    if not node.recipe.policy.tolerated_failures:
        return []
    results = (account.result for account in accounts_of(*runners_of(node, ti)) if "failed" in account.result.records)
    return [entry.own_key for result in results for entry in Entries(result, fetch_for(result)).all("failed")]
