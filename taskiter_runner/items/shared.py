"""The arguments that all items share: resolved once, and handed to each indexed task as its own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from taskiter_runner.inputs.calls import calls_in
from taskiter_runner.inputs.resources import Resource, Supply
from taskiter_runner.items.templates import Templates, settle
from taskiter_runner.sdk.isolation import COPY, Copier, Guarded, is_large, members, private_copy
from taskiter_runner.sdk.xcom_args import Reference

_OF_CALLS = ("op_args", "op_kwargs")
"""Each entry of these is an argument in its own right, with a size of its own."""

Opened = Mapping[Supply, Any]
"""The objects that an item's resources have yielded."""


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
        supply_of: Callable[[Resource[Any]], Supply],
    ) -> None:
        supplied = {name: _with_supplies(value, supply_of) for name, value in values.items() if calls_in(value)}
        self.supplies = [supply_of(call) for call in calls_in([*values.values()]) if isinstance(call, Resource)]
        self.values = {
            name: _resolved(value, context, templates.settled) if name in templated else value
            for name, value in {**values, **supplied}.items()
        }
        """A `Supply` stands for each resource."""
        self._supplied = list(supplied)
        self.has_templates = False
        self.guards: list[Guarded] = []
        for name, value in self.values.items():
            static: set[int] = set()
            is_dynamic = name in templated and templates.is_dynamic(value, extensions, static)
            self.has_templates |= is_dynamic
            # Rendering writes into some objects, so what it touches is copied whatever its size.
            parts = _static_parts(value, static) if is_dynamic else members(value) if name in _OF_CALLS else [value]
            self.guards += [
                Guarded(name, part)
                for part in parts
                if is_large(part) and not (name in supplied and _holds_supply(part))
            ]
        large = {id(guard.value) for guard in self.guards}
        templates.settled.update(large)
        self._is_large = (lambda value: id(value) in large) if large else None
        self._copied = [name for name, value in self.values.items() if private_copy(value, self._is_large) is not value]

    def fresh(self, opened: Opened | None = None) -> dict[str, Any]:
        values = self.values.copy()
        for name in self._copied:
            values[name] = private_copy(values[name], self._is_large)
        if opened is not None:
            for name in self._supplied:
                value = values[name]
                values[name] = opened[value] if isinstance(value, Supply) else self._with_objects(value, opened)
        return values

    def _with_objects(self, value: Any, opened: Opened) -> Any:
        def stand_in(part: Any) -> Any:
            if isinstance(part, Supply):
                return opened[part]
            return (
                COPY
                if isinstance(part, dict | list | tuple) and not (self._is_large and self._is_large(part))
                else part
            )

        return Copier(stand_in).copy(value)


def _with_supplies(value: Any, supply_of: Callable[[Resource[Any]], Supply]) -> Any:
    def stand_in(part: Any) -> Any:
        if isinstance(part, Resource):
            return supply_of(part)
        return COPY if isinstance(part, dict | list | tuple) else part

    return Copier(stand_in).copy(value)


def _holds_supply(value: Any) -> bool:
    return any(_parts(value, lambda part: isinstance(part, Supply)))


def _static_parts(value: Any, static: set[int]) -> Iterator[Any]:
    return _parts(value, lambda part: id(part) in static)


def _parts(value: Any, is_wanted: Callable[[Any], bool]) -> Iterator[Any]:
    """Yield the outermost ones that are wanted."""
    waiting, seen = [value], {id(value)}
    while waiting:
        for member in members(waiting.pop()):
            if id(member) not in seen:
                seen.add(id(member))
                if is_wanted(member):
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
