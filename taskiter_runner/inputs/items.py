"""The two shapes of input, a cross product and a list of rows, as streams of items."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from taskiter_runner.core.extent import MOST_ITEMS, Selection, checked_total
from taskiter_runner.core.keys import Origin
from taskiter_runner.core.stop import Stopped
from taskiter_runner.inputs import upstreams
from taskiter_runner.inputs.blocks import Given
from taskiter_runner.inputs.columns import Column, InputError, Opener
from taskiter_runner.inputs.sources import Mapped, Source
from taskiter_runner.sdk.xcom_args import Reference

if TYPE_CHECKING:
    from taskiter_runner.inputs.reader import SourceReader


class Items(NamedTuple):
    """An opened input."""

    total: int | None
    """None if that is known only once it has been read."""
    read: Callable[[range], Iterator[Given]]
    """Yields the items at some indexes, to its end. For one thread; raises `InputError` if it fails as a whole."""
    origin: Callable[[int], Origin] | None = None
    """By index, if the input is one result."""
    reader: SourceReader | None = None
    """If the input has a source. It must be connected before `read`, and closed after it."""

    def read_at(self, indexes: range | Selection) -> Iterator[Given]:
        return self.read(indexes) if isinstance(indexes, range) else chain.from_iterable(map(self.read, indexes.runs()))

    def first(self, count: int) -> Items:
        if self.total is not None:
            return self._replace(total=min(self.total, count))
        return self._replace(read=lambda indexes: islice(self.read(indexes), count))


_NO_ITEMS = Items(0, lambda indexes: iter(()))


@dataclass(frozen=True)
class Product:
    """The input of ``.iterate()``."""

    value: dict[str, Any]

    @property
    def source(self) -> Source[Any] | None:
        """Only the first argument can be one."""
        return first if isinstance(first := next(iter(self.value.values())), Source) else None

    @property
    def literal_names(self) -> tuple[str, ...]:
        return tuple(name for name, each in self.value.items() if not isinstance(each, Reference))

    def open(self, context: Any, check_stop: Callable[[], None]) -> Items:
        if upstreams.is_skipped(self.value, context):
            return _NO_ITEMS
        uses = [_references(each) for each in self.value.values()]
        inner = {reference for references in uses[1:] for reference in references}
        opener = Opener(context, inner | _used_twice(uses[0]), check_stop)
        known = {name: each for name, each in self.value.items() if not isinstance(each, Source)}
        columns = {name: opener.open(each, f"the argument {name!r}") for name, each in known.items()}
        literals = self.literal_names
        total = checked_total(math.prod(column.length for column in columns.values()))
        if source := self.source:
            return _from_source(source, partial(_crossed, next(iter(self.value)), columns, literals), total)
        origin = next(iter(columns.values())).origin if len(columns) == 1 else None
        return Items(total, lambda indexes: _product(columns, literals, indexes), origin)


@dataclass(frozen=True)
class Rows:
    """The input of ``.iterate_kwargs()``."""

    value: Any
    literal_names = ()
    """Of the items that a source gives."""

    @property
    def source(self) -> Source[Any] | None:
        return self.value if isinstance(self.value, Source) else None

    def open(self, context: Any, check_stop: Callable[[], None]) -> Items:
        if source := self.source:
            return _from_source(source, partial(_as_rows, source), 1)
        if upstreams.is_skipped(self.value, context):
            return _NO_ITEMS
        column = Opener(context, _used_twice(_references(self.value)), check_stop).open(self.value, "the kwargs")
        is_literal = not isinstance(self.value, Reference)

        def item(index: int) -> Given:
            row = column.get(index)
            if is_reference := isinstance(row, Reference):
                row = row.resolve(context)
            check_row(row)
            return (row := dict(row)), row.keys() if is_literal and not is_reference else (), None

        return Items(
            checked_total(column.length), lambda indexes: (_attempt(item, index) for index in indexes), column.origin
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


def _from_source(source: Source[Any], items_of: Callable[[Iterator[Mapped]], Iterator[Given]], width: int) -> Items:
    """:param width: How many items each of its values makes."""
    from taskiter_runner.inputs.reader import SourceReader

    if not width:
        return _NO_ITEMS
    reader = SourceReader(source, most=MOST_ITEMS // width)
    return Items(None, lambda _: items_of(reader.values()), reader=reader)


def _crossed(
    name: str, inner: dict[str, Column], literals: tuple[str, ...], values: Iterator[Mapped]
) -> Iterator[Given]:
    if not inner:
        for value, error in values:
            yield ({name: value}, (), None) if error is None else ({}, (), error)
        return
    width = math.prod(column.length for column in inner.values())
    for value, error in values:
        head = {name: value} if error is None else {}
        for arguments, own_literals, own_error in _product(inner, literals, range(width)):
            yield head | arguments, own_literals, error or own_error


def _as_rows(source: Source[Any], values: Iterator[Mapped]) -> Iterator[Given]:
    for row, error in values:
        if error is None:
            try:
                check_row(row)
            except TypeError as refusal:
                error = TypeError(f"{refusal} from {source.of}")
        yield (dict(row), (), None) if error is None else ({}, (), error)


def _product(columns: dict[str, Column], literals: tuple[str, ...], indexes: range) -> Iterator[Given]:
    *outer, (last_name, (width, get_last, _)) = columns.items()

    def prefix(row: int) -> Given:
        positions = []
        for _, column in reversed(outer):
            row, position = divmod(row, column.length)
            positions.append(position)
        return {name: column.get(positions.pop()) for name, column in outer}, literals, None

    for row in range(indexes.start // width, -(-indexes.stop // width)) if indexes else ():
        (head, _, head_error), first = _attempt(prefix, row), row * width
        for position in range(max(0, indexes.start - first), min(width, indexes.stop - first)):
            try:
                item: Given = {**head, last_name: get_last(position)}, literals, head_error
            except (InputError, Stopped):
                raise
            except BaseException as error:
                item = head, (), head_error or error
            yield item


def _attempt(make: Callable[[int], Given], index: int) -> Given:
    try:
        return make(index)
    except (InputError, Stopped):
        raise
    except BaseException as error:
        return {}, (), error


def _references(value: Any) -> list[tuple[str, str]]:
    is_read_here = isinstance(value, Reference) and not isinstance(value, Source)
    return [(task.task_id, key) for task, key in value.iter_references()] if is_read_here else []


def _used_twice(references: list[tuple[str, str]]) -> set[tuple[str, str]]:
    return {reference for reference, uses in Counter(references).items() if uses > 1}
