"""The wrappers that give OpenLineage an iterated task's datasets. They are called only where OpenLineage is on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from taskiter_runner.core.current import CURRENT


def extractor_class(wrapped: Callable[..., Any], manager: Any, args: Any, kwargs: Any) -> Any:
    return manager.default_extractor if _is_ours(*args, *kwargs.values()) else wrapped(*args, **kwargs)


def operator_class(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    task = (*args, *kwargs.values())[0]
    return task.operator_class if _is_ours(task) else wrapped(*args, **kwargs)


def add_asset(wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
    wrapped(*args, **kwargs)
    if (task := CURRENT.get()) is not None:
        from taskiter_runner.sdk import lineage

        if lineage.is_on():
            wrapped.__func__(lineage.hook_collector_of(task.operator), *args, **kwargs)


def _is_ours(task: Any, *_: Any) -> bool:
    return getattr(type(task), "is_taskiter_node", False)
