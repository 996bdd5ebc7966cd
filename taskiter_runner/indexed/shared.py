"""The arguments that all items share: resolved once, and handed to each indexed task as its own."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from taskiter_runner.fingerprint import SCALARS
from taskiter_runner.indexed.isolation import Guarded, is_large, private_copy
from taskiter_runner.indexed.templates import Templates, settle
from taskiter_runner.sdk.xcom_args import Reference


class SharedArguments:
    """
    Some named values. Any thread may call `fresh`.

    :param templated: The names that Airflow renders, and so the ones in which it resolves references.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        templated: Collection[str],
        templates: Templates,
        extensions: tuple[str, ...],
        context: Mapping[str, Any],
    ) -> None:
        self.values = {
            name: _resolved(value, context, templates.settled) if name in templated else value
            for name, value in values.items()
        }
        dynamic = {
            name
            for name, value in self.values.items()
            if name in templated and templates.is_dynamic(value, extensions, set())
        }
        self.has_templates = bool(dynamic)
        # Rendering writes into some objects, so what it touches is copied whatever its size.
        self.large = {name: value for name, value in self.values.items() if name not in dynamic and is_large(value)}
        self.guards = [Guarded(name, value) for name, value in self.large.items()]
        templates.settled.update(map(id, self.large.values()))
        self._copied = [name for name, value in self.values.items() if type(value) not in SCALARS]
        self._copied = [name for name in self._copied if name not in self.large]

    def fresh(self) -> dict[str, Any]:
        values = self.values.copy()
        for name in self._copied:
            values[name] = private_copy(values[name])
        return values


def _resolved(value: Any, context: Mapping[str, Any], settled: set[int]) -> Any:
    if isinstance(value, Reference):
        settle(value := value.resolve(context), settled)  # type: ignore[arg-type]
        return value
    if type(value) is dict:
        return {key: _resolved(member, context, settled) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_resolved(member, context, settled) for member in value])
    return value
