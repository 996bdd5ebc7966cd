"""The SDK's references to other tasks' values, and the lazy sequences that they resolve to."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from airflow.sdk import BaseOperator, TaskGroup
from airflow.sdk.definitions._internal.mixins import ResolveMixin
from airflow.sdk.definitions._internal.types import is_arg_set
from airflow.sdk.definitions.mappedoperator import MappedOperator
from airflow.sdk.definitions.xcom_arg import ConcatXComArg, MapXComArg, ZipXComArg
from airflow.sdk.execution_time.lazy_sequence import LazyXComSequence

__all__ = ["LAZY_SEQUENCES", "Node", "Reference", "callables_under", "is_arg_set", "sequences_under"]

Node = BaseOperator | MappedOperator | TaskGroup

Reference = ResolveMixin
"""An `XComArg`, a Dag's or a mapped task group's argument, or a ``literal()``: it has ``resolve(context)``."""


def _class_resolved_to(reference: Any) -> Any:
    """Airflow keeps the names of these classes to itself."""
    return type(inspect.unwrap(type(reference).resolve)(reference, {}))


_EMPTY: Any = SimpleNamespace(resolve=lambda context: [])
_MAPPED = _class_resolved_to(MapXComArg(_EMPTY, []))
_JOINED = (_class_resolved_to(ZipXComArg([_EMPTY])), _class_resolved_to(ConcatXComArg([_EMPTY])))

LAZY_SEQUENCES: tuple[type, ...] = (LazyXComSequence, _MAPPED, *_JOINED)


def callables_under(reference: Any) -> list[Any]:
    """Return those of every ``.map()`` in a reference."""
    if isinstance(reference, MapXComArg):
        return [*callables_under(reference.arg), *reference.callables]
    joined = reference.args if isinstance(reference, ZipXComArg | ConcatXComArg) else ()
    return [each for inner in joined for each in callables_under(inner)]


def sequences_under(resolved: Any) -> Iterator[Any]:
    """Yield the sequences that a resolved ``.map()``, ``.zip()`` or ``.concat()`` reads from."""
    if isinstance(resolved, _MAPPED):
        yield from sequences_under(resolved.value)
    elif isinstance(resolved, _JOINED):
        for value in resolved.values:
            yield from sequences_under(value)
    else:
        yield resolved
