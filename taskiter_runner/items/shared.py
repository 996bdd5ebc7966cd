"""The arguments that all items share: resolved once, and handed to each indexed task as its own."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from inspect import isfunction
from itertools import islice
from typing import Any

from taskiter_runner.core.fingerprint import SCALARS
from taskiter_runner.inputs.calls import calls_in
from taskiter_runner.inputs.resources import Resource, Supply
from taskiter_runner.items.templates import Templates, settle
from taskiter_runner.sdk.isolation import COPY, Copier, Copies, copy_of_tree, members
from taskiter_runner.sdk.isolation.kinds import is_array
from taskiter_runner.sdk.isolation.sharing import MOST_COPIED, Sharing
from taskiter_runner.sdk.xcom_args import Reference

log = logging.getLogger("taskiter")

_SLOW_SECONDS = 0.02

_OF_CALLS = ("op_args", "op_kwargs")
"""Each entry of these is an argument in its own right, with a size of its own."""

_MOST_IN_FULL = 200
"""A fingerprint has a larger value as a digest. Stored checkpoints depend on this, and on `_is_large`."""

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
        sharing: Sharing,
        most_copied: int = MOST_COPIED,
    ) -> None:
        supplied = {name: _with_supplies(value, supply_of) for name, value in values.items() if calls_in(value)}
        self.supplies = [supply_of(call) for call in calls_in([*values.values()]) if isinstance(call, Resource)]
        self.values = {
            name: _resolved(value, context, templates.settled) if name in templated else value
            for name, value in {**values, **supplied}.items()
        }
        """A `Supply` stands for each resource."""
        self.has_templates = False
        self.large: list[Any] = []
        """The parts that are too large to search for templates, or to fingerprint, for each item."""
        self._sharing = sharing
        self._same: dict[str, Any] = {}
        """In the order of `values`, with what every item gets, unless it is one of the following."""
        self._flat: list[str] = []
        self._trees: list[str] = []
        self._nested: list[str] = []
        self._supplied = [name for name in supplied if isinstance(self.values[name], Supply)]
        for name, value in self.values.items():
            self._same[name] = value
            static: set[int] = set()
            is_dynamic = name in templated and templates.is_dynamic(value, extensions, static)
            self.has_templates |= is_dynamic
            if type(value) in SCALARS or name in self._supplied or (name == "python_callable" and isfunction(value)):
                continue
            parts = _static_parts(value, static) if is_dynamic else members(value) if name in _OF_CALLS else [value]
            self.large += [part for part in parts if _is_large(part) and not (name in supplied and _holds_supply(part))]
            own = {id(value)} if is_dynamic or name in _OF_CALLS else set()
            if is_dynamic:  # Rendering writes into some objects, so what it touches is copied whatever its size.
                own.update(id(part) for part in _all_parts(value, static) if type(part) not in SCALARS)
            if name in supplied:
                own.update(id(part) for part in _all_parts(value, ()) if _is_or_holds_supply(part))
            sharing.add(name, value, own, MOST_COPIED if name in _OF_CALLS or _is_flat_list(value) else most_copied)
            self._plan(name, value, is_supplied=name in supplied)
        templates.settled.update(map(id, self.large))

    def fresh(self, opened: Opened | None = None, copies: Copies | None = None) -> dict[str, Any]:
        """:param copies: Those made for this item so far, so that an object in two of its arguments stays one."""
        values = self._same.copy()
        for name in self._flat:
            values[name] = values[name].copy()
        for name in self._trees:
            values[name] = copy_of_tree(values[name], set())
        if self._nested:
            copies = {} if copies is None else copies
            if opened:
                copies.update({id(supply): each for supply, each in opened.items()})
            copy = Copier(self._sharing.stand_in, copies).copy
            for name in self._nested:
                values[name] = copy(values[name])
        if opened is not None:
            for name in self._supplied:
                values[name] = opened[values[name]]
        return values

    def _plan(self, name: str, value: Any, *, is_supplied: bool) -> None:
        began = time.thread_time()
        one = self._sharing.copy(value, {})
        if (seconds := time.thread_time() - began) > _SLOW_SECONDS:
            log.info(
                "Each item gets its own copy of %r, which takes %.0f ms. If they only read it, make it a @resource",
                *(name, seconds * 1000),
            )
        if not is_supplied and (one is value or id(one) in self._sharing.originals):
            self._same[name] = one
        elif type(value) in (dict, list) and not _is_large(value) and copy_of_tree(value, set()) is not None:
            (self._flat if SCALARS.issuperset(map(type, members(value))) else self._trees).append(name)
        else:
            self._nested.append(name)


def _is_flat_list(value: Any) -> bool:
    return type(value) is list and SCALARS.issuperset(map(type, value))


def _is_large(value: Any) -> bool:
    waiting, size = [value], 0
    while waiting:
        if is_array(type(value := waiting.pop())):
            size += math.prod(value.shape)
        for member in islice(members(value), _MOST_IN_FULL + 1):
            size += 1
            waiting.append(member)
        if size > _MOST_IN_FULL:
            return True
    return False


def _with_supplies(value: Any, supply_of: Callable[[Resource[Any]], Supply]) -> Any:
    def stand_in(part: Any) -> Any:
        if isinstance(part, Resource):
            return supply_of(part)
        return COPY if isinstance(part, dict | list | tuple) else part

    return Copier(stand_in).copy(value)


def _holds_supply(value: Any) -> bool:
    return any(_parts(value, lambda part: isinstance(part, Supply)))


def _is_or_holds_supply(value: Any) -> bool:
    return isinstance(value, Supply) or _holds_supply(value)


def _all_parts(value: Any, left_out: Collection[int]) -> list[Any]:
    found, seen = [value], {id(value)}
    for holder in found:  # It grows meanwhile.
        for member in members(holder):
            if id(member) not in seen and id(member) not in left_out:
                seen.add(id(member))
                found.append(member)
    return found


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
