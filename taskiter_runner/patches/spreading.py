"""The wrappers that let a spread task pass for one task. Every Dag imports this module, so it imports little."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

_NODES = "taskiter_runner.define.spread"
"""Until it is imported, no task has been spread."""


def set_relatives(wrapped: Callable[..., Any], node: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    if nodes := sys.modules.get(_NODES):
        others = args[0] if args else kwargs["task_or_task_list"]
        ends = [node, *(task for each in (others if isinstance(others, Sequence) else [others]) for task in each.roots)]
        for task in ends:
            if isinstance(task, nodes.Collector):
                task.settle()


def follow_branch(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    if not (nodes := sys.modules.get(_NODES)):
        return wrapped(*args, **kwargs)
    given = {**dict(zip(("ti", "branch_task_ids"), args, strict=False)), **kwargs}
    chosen = given["branch_task_ids"]
    if isinstance(chosen, Iterable):
        chosen = [chosen] if isinstance(chosen, str) else list(chosen)
        tasks = map(given["ti"].task.dag.task_dict.get, chosen)
        chosen += [task.shares_id for task in list(tasks) if isinstance(task, nodes.Collector)]
    return wrapped(**{**given, "branch_task_ids": chosen})
