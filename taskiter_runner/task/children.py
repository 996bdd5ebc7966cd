"""The tasks that follow an iterated one: which of its steps each follows, and which are skipped by its skips."""

from __future__ import annotations

from typing import Any

from taskiter_runner.core.graph import SKIPPED_WITH_ANY_PARENT, split_key
from taskiter_runner.items.recipe import Group
from taskiter_runner.sdk import xcoms
from taskiter_runner.sdk.references import keys_taken_by
from taskiter_runner.storage.keys import RECORDS_KEY
from taskiter_runner.task import handles
from taskiter_runner.task.job import Job
from taskiter_runner.task.spread.across import SHARES_SUFFIX

_NEED_A_SUCCESS = ("one_success", "one_done", "none_failed_min_one_success")


def steps_behind(child: Any, task_id: str, group: Group) -> set[int] | None:
    """Return the steps that a task after a group follows, or None if it follows the whole."""
    names = [step.name for step in group.steps]
    taken = {split_key(key)[0] for key in keys_taken_by(child, task_id)}
    found = {names.index(name) for name in taken if name is not None and name in names}
    found |= {
        at for at, step in enumerate(group.steps) if child.task_id.removesuffix(SHARES_SUFFIX) in step.children_outside
    }
    if None in taken and found and group.result is not None:
        found.add(group.result)
    return found or None


def follows_a_skip(child: Any, job: Job, results: handles.Results) -> bool:
    if job.recipe.group is None:
        return bool(results.skipped)
    return not _steps_before(child, job).isdisjoint(results.skipped_steps)


def _is_ruled_out(child: Any, job: Job, results: handles.Results) -> bool:
    """For one that follows a skip. The scheduler would take the group's success for that of the child's steps."""
    if job.recipe.group and child.trigger_rule in _NEED_A_SUCCESS and len(child.upstream_task_ids) == 1:
        return _steps_before(child, job).isdisjoint(results.succeeded_steps)
    return child.trigger_rule in SKIPPED_WITH_ANY_PARENT


def _steps_before(child: Any, job: Job) -> set[str]:
    group = job.recipe.group
    assert group is not None
    leaves = {at for at, step in enumerate(group.steps) if not step.node.downstream_task_ids}
    followed = steps_behind(child, job.name, group) or (leaves if group.result is None else {group.result})
    return {group.steps[at].name for at in followed}


def skip_children(job: Job, followers: list[Any], results: handles.Results) -> None:
    """Skip the tasks that a skipped instance of a mapped task would skip."""
    group = job.node.get_closest_mapped_task_group()
    children = [
        child
        for child in followers
        if _is_ruled_out(child, job, results) and not child.is_teardown and not _takes_only_records(child, job.name)
    ]
    now: list[str | tuple[str, int]] = [
        (child.task_id, job.ti.map_index) if group and child.get_closest_mapped_task_group() is group else child.task_id
        for child in children
    ]
    if children:
        xcoms.skip_downstream(job.ti, sorted(child.task_id for child in children), now)


def _takes_only_records(child: Any, task_id: str) -> bool:
    keys = keys_taken_by(child, task_id)
    return bool(keys) and all(key.startswith(RECORDS_KEY) for key in keys)
