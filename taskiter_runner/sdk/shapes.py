"""What kind of node a task is, and where it stands. Any task may import this, so it imports nothing."""

from __future__ import annotations

from typing import Any


def is_iterated(node: Any) -> bool:
    """Of the nodes of a spread task, only the one with the user's task id and the result has a recipe."""
    return type(node).__module__.startswith("taskiter_runner.") and hasattr(node, "recipe")


def is_group_read_from_outside(upstream: Any, reader: Any) -> bool:
    """Say whether the upstream is in a mapped task group, and the reader gets the value of each of its instances."""
    groups = {group.group_id for group in upstream.iter_mapped_task_groups()}
    return bool(groups) and groups.isdisjoint(group.group_id for group in reader.iter_mapped_task_groups())
