"""The SDK's references to other tasks' values, and the lazy sequences that they resolve to."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from airflow.sdk.definitions._internal.mixins import ResolveMixin
from airflow.sdk.definitions._internal.node import DAGNode
from airflow.sdk.definitions._internal.types import is_arg_set
from airflow.sdk.definitions.xcom_arg import _ConcatResult, _MapResult, _ZipResult
from airflow.sdk.execution_time.lazy_sequence import LazyXComSequence

__all__ = ["LAZY_SEQUENCES", "Node", "Reference", "is_arg_set", "sequences_under"]

Node = DAGNode
"""An operator or a task group."""

Reference = ResolveMixin
"""An `XComArg`, a Dag's or a mapped task group's argument, or a ``literal()``: it has ``resolve(context)``."""

LAZY_SEQUENCES = (LazyXComSequence, _MapResult, _ZipResult, _ConcatResult)


def sequences_under(resolved: Any) -> Iterator[Any]:
    """Yield the sequences that a resolved ``.map()``, ``.zip()`` or ``.concat()`` reads from."""
    if isinstance(resolved, _MapResult):
        yield from sequences_under(resolved.value)
    elif isinstance(resolved, _ZipResult | _ConcatResult):
        for value in resolved.values:
            yield from sequences_under(value)
    else:
        yield resolved
