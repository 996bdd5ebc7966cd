"""The arguments that all items share: resolved once, and handed to each indexed task as its own."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from taskiter_runner.items.templates import Templates, settle
from taskiter_runner.sdk.isolation import COPY, Copier, Guarded, is_large, members, private_copy
from taskiter_runner.sdk.xcom_args import Reference

_OF_CALLS = ("op_args", "op_kwargs")
"""Each entry of these is an argument in its own right, with a size of its own."""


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
        self.has_templates = False
        self.guards: list[Guarded] = []
        for name, value in self.values.items():
            static: set[int] = set()
            is_dynamic = name in templated and templates.is_dynamic(value, extensions, static)
            self.has_templates |= is_dynamic
            # Rendering writes into some objects, so what it touches is copied whatever its size.
            parts = _static_parts(value, static) if is_dynamic else members(value) if name in _OF_CALLS else [value]
            self.guards += [Guarded(name, part) for part in parts if is_large(part)]
        large = {id(guard.value) for guard in self.guards}
        templates.settled.update(large)
        self._is_large = (lambda value: id(value) in large) if large else None
        self._copied = [name for name, value in self.values.items() if private_copy(value, self._is_large) is not value]

    def fresh(self) -> dict[str, Any]:
        values = self.values.copy()
        for name in self._copied:
            values[name] = private_copy(values[name], self._is_large)
        return values


def _static_parts(value: Any, static: set[int]) -> Iterator[Any]:
    waiting, seen = [value], {id(value)}
    while waiting:
        for member in members(waiting.pop()):
            if id(member) not in seen:
                seen.add(id(member))
                if id(member) in static:
                    yield member
                else:
                    waiting.append(member)


def _resolved(value: Any, context: Mapping[str, Any], settled: set[int]) -> Any:
    def stand_in(part: Any) -> Any:
        if isinstance(part, Reference):
            settle(part := part.resolve(context), settled)  # type: ignore[arg-type]
            return part
        return COPY if type(part) in (dict, list, tuple) else part

    return Copier(stand_in).copy(value)
