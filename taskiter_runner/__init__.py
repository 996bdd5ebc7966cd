"""Run any Airflow operator over many items inside one task instance."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from taskiter_runner.core.policy import ItemPolicy, Limit
    from taskiter_runner.define.api import iterate, iterate_kwargs, spread
    from taskiter_runner.define.records import records
    from taskiter_runner.inputs.resources import resource
    from taskiter_runner.inputs.sources import source
    from taskiter_runner.storage.results.entries import StepRecord
    from taskiter_runner.storage.results.iterable import ItemFailure, XComIterable
    from taskiter_runner.storage.results.records import ItemRecord

__all__ = [
    "ItemFailure",
    "ItemPolicy",
    "ItemRecord",
    "Limit",
    "StepRecord",
    "XComIterable",
    "iterate",
    "iterate_kwargs",
    "records",
    "resource",
    "source",
    "spread",
]

# Every `import airflow` imports this package, so the public names load when they are first asked for.
_HOMES = {
    "ItemFailure": "storage.results.iterable",
    "ItemRecord": "storage.results.records",
    "StepRecord": "storage.results.entries",
    "records": "define.records",
    "ItemPolicy": "core.policy",
    "Limit": "core.policy",
    "XComIterable": "storage.results.iterable",
    "iterate": "define.api",
    "iterate_kwargs": "define.api",
    "spread": "define.api",
    "resource": "inputs.resources",
    "source": "inputs.sources",
}


if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
