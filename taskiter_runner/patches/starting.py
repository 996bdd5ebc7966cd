"""The wrapper that keeps the package's few objects from costing every task a full garbage collection."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any


def freeze_inherited_objects(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    """
    Have the collector pass over what the task's process holds from its supervisor, as LocalExecutor's workers do.

    Those are some 180,000 objects of Airflow's modules, which live as long as the process. Visiting them also copies
    every page that they are on. A short task ends just before such a visit is due, and any further import brings it on.
    """
    gc.freeze()
    return wrapped(*args, **kwargs)
