"""The two shapes of input, a cross product and a list of rows, as streams of items."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from taskiter_runner.core.extent import checked_total
from taskiter_runner.core.item import Item, Origin
from taskiter_runner.core.stop import Stopped
from taskiter_runner.inputs import upstreams
from taskiter_runner.inputs.sources import InputError, Opener, Source
from taskiter_runner.sdk.xcom_args import Reference


class Items(NamedTuple):
    """An opened input."""

    total: int | None
    """None if that is known only once it has been read."""
    read: Callable[[range], Iterator[Item]]
    """Yields the items at some indexes, to its end. For one thread; raises `InputError` if it fails as a whole."""
    origin: Callable[[int], Origin] | None = None
    """By index, if the input is one result. For that same thread."""


_NO_ITEMS = Items(0, lambda indexes: iter(()))


@dataclass(frozen=True)
class Product:
    """The input of ``.iterate()``."""

    value: dict[str, Any]

    def open(self, context: Any, check_stop: Callable[[], None]) -> Items:
        if upstreams.is_skipped(self.value, context):
            return _NO_ITEMS
        uses = [_references(each) for each in self.value.values()]
        inner = {reference for references in uses[1:] for reference in references}
        opener = Opener(context, inner | _used_twice(uses[0]), check_stop)
        sources = {name: opener.open(each, f"the argument {name!r}") for name, each in self.value.items()}
        literals = tuple(name for name, each in self.value.items() if not isinstance(each, Reference))
        total = checked_total(math.prod(source.length for source in sources.values()))
        origin = next(iter(sources.values())).origin if len(sources) == 1 else None
        return Items(total, lambda indexes: _product(sources, literals, indexes), origin)


@dataclass(frozen=True)
class Rows:
    """The input of ``.iterate_kwargs()``."""

    value: Any

    def open(self, context: Any, check_stop: Callable[[], None]) -> Items:
        if upstreams.is_skipped(self.value, context):
            return _NO_ITEMS
        source = Opener(context, _used_twice(_references(self.value)), check_stop).open(self.value, "the kwargs")
        is_literal = not isinstance(self.value, Reference)

        def item(index: int) -> Item:
            row = source.get(index)
            if is_reference := isinstance(row, Reference):
                row = row.resolve(context)
            check_row(row)
            return Item(index, row := dict(row), row.keys() if is_literal and not is_reference else ())

        return Items(
            checked_total(source.length), lambda indexes: (_attempt(item, index) for index in indexes), source.origin
        )


def in_order(value: Any) -> Any:
    """Return an input in a form whose fingerprint depends on its order, which a dict's does not."""
    return list(value.items()) if isinstance(value, Mapping) else value


def check_row(row: Any) -> None:
    if not isinstance(row, Mapping):
        raise TypeError(f"iterate_kwargs() needs a mapping for each item, and got a {type(row).__name__}")
    for key in row:
        if not isinstance(key, str):
            raise TypeError(f"iterate_kwargs() needs keys that are strings, and got {key!r}")


def _product(sources: dict[str, Source], literals: tuple[str, ...], indexes: range) -> Iterator[Item]:
    *outer, (last_name, (width, get_last, _)) = sources.items()

    def prefix(row: int) -> Item:
        positions = []
        for _, source in reversed(outer):
            row, position = divmod(row, source.length)
            positions.append(position)
        return Item(-1, {name: source.get(positions.pop()) for name, source in outer}, literals)

    for row in range(indexes.start // width, -(-indexes.stop // width)) if indexes else ():
        head, first = _attempt(prefix, row), row * width
        for index in range(max(first, indexes.start), min(first + width, indexes.stop)):
            try:
                item = Item(index, {**head.arguments, last_name: get_last(index - first)}, literals, head.error)
            except (InputError, Stopped):
                raise
            except BaseException as error:
                item = Item(index, head.arguments, (), head.error or error)
            yield item


def _attempt(make: Callable[[int], Item], index: int) -> Item:
    try:
        return make(index)
    except (InputError, Stopped):
        raise
    except BaseException as error:
        return Item(index, {}, (), error)


def _references(value: Any) -> list[tuple[str, str]]:
    return [(task.task_id, key) for task, key in value.iter_references()] if isinstance(value, Reference) else []


def _used_twice(references: list[tuple[str, str]]) -> set[tuple[str, str]]:
    return {reference for reference, uses in Counter(references).items() if uses > 1}
