"""How our options ride through ``partial()`` and ``expand()``. Every Dag imports this, so it imports nothing."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

OPTIONS = ("task_concurrency", "item_policy")

DETACHED: ContextVar[bool] = ContextVar("taskiter_detached", default=False)
"""While true, `.expand()` builds its operator without adding it to the Dag."""

IN_GROUP: ContextVar[bool] = ContextVar("taskiter_in_group", default=False)
"""True while the function of an iterated task group defines its steps."""

TASK_DEFAULTS = "taskiter_default_args"


def task_defaults(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the ``default_args`` that were given to ``partial()`` or to the decorator."""
    return arguments.get(TASK_DEFAULTS) or arguments.get("default_args") or {}
