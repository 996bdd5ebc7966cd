"""Run any Airflow operator over many items inside one task instance."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from taskiter_runner.core.policy import ItemPolicy
    from taskiter_runner.define.api import iterate
    from taskiter_runner.storage.results.iterable import XComIterable

__all__ = ["ItemPolicy", "XComIterable", "iterate"]

# Every `import airflow` imports this package, so the public names load when they are first asked for.
_HOMES = {"ItemPolicy": "core.policy", "XComIterable": "storage.results.iterable", "iterate": "define.api"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
