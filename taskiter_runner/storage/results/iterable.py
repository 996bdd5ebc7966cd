"""`XComIterable`, the result of an iterated task."""

from __future__ import annotations

import operator
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, overload

from taskiter_runner.sdk import xcoms
from taskiter_runner.storage import codec
from taskiter_runner.storage.results import passing
from taskiter_runner.storage.results.format import Handle, read_handle
from taskiter_runner.storage.results.marks import PUSHING, RESULT_CLASS
from taskiter_runner.storage.results.pages import Pages, SplitPage

T = TypeVar("T", covariant=True)


class ItemFailure(NamedTuple):
    """An item that failed within ``tolerated_failures``."""

    index: int  # type: ignore[assignment]
    label: str | None
    error: str


class XComIterable(Sequence[T]):
    """
    The results of an iterated task in index order, read a page at a time. Any thread may read it.

    Skipped and tolerated items have no value in it, so a position is an index only up to the first such gap.
    Airflow makes these; there is no public constructor.
    """

    __module__ = "taskiter_runner"  # Stored values name the class by this path.

    def __init__(self, handle: Handle, previous_pass: bool | None) -> None:
        self._handle = handle
        self._values = Pages(handle, handle.parts, previous_pass=previous_pass)
        self._failures = Pages(handle, handle.failures, previous_pass=previous_pass)
        self._copies: dict[Any, Any] = {}
        """The handle of the copy that a task instance has made to pass it on, by the instance's id."""

    def __len__(self) -> int:
        return self._values.length

    @overload
    def __getitem__(self, position: int) -> T: ...

    @overload
    def __getitem__(self, position: slice) -> list[T]: ...

    def __getitem__(self, position: int | slice) -> T | list[T]:
        if isinstance(position, slice):
            return [self[each] for each in range(len(self))[position]]
        position = self._checked(position)
        return _value(self._values.around(position), position)  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[T]:
        for lines in self._values:
            yield from map(codec.decode, lines.texts)

    def items(self) -> Iterator[tuple[int, T]]:
        """Yield ``(index, value)``, where the index is that of the item which gave the value."""
        return _items(self._values)

    @property
    def failures(self) -> list[ItemFailure]:
        """The items that failed within ``tolerated_failures``, in index order: ``index``, ``label`` and ``error``."""
        return [ItemFailure(index, *failure) for index, failure in _items(self._failures)]

    async def aget(self, position: int) -> T:
        """Return ``self[position]`` without blocking the event loop."""
        position = self._checked(position)
        return _value(await self._page_around(position), position)  # type: ignore[no-any-return]

    async def __aiter__(self) -> AsyncIterator[T]:
        position = 0
        while position < len(self):
            lines = await self._page_around(position)
            for text in lines.texts:
                yield codec.decode(text)
            position = lines.positions.stop

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence) or isinstance(other, str | bytes):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return f"<XComIterable of {len(self):,} from {self._handle.task_id}>"

    def __str__(self) -> str:
        """The values as a list, which is what a template that pulls a mapped task's results shows."""
        return str(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a list: a virtualenv may have neither this package nor a way to reach Airflow."""
        return list, (), None, iter(self)

    def __copy__(self) -> XComIterable[T]:
        return self

    def __deepcopy__(self, _: object) -> XComIterable[T]:
        return self

    def serialize(self) -> str:
        """For Airflow, which calls this to show a rendered template field."""
        return repr(self)

    @staticmethod
    def deserialize(data: dict[str, Any], version: int) -> XComIterable[Any]:
        """For Airflow's serde."""
        return open_result(data, previous_pass=None)

    def _checked(self, position: int) -> int:
        position = operator.index(position)
        if not -len(self) <= position < len(self):
            raise IndexError(f"position {position} is outside {self!r}")
        return position % len(self)

    async def _page_around(self, position: int) -> SplitPage:
        return self._values.held(position) or await xcoms.awaited(self._values.around, position)


def open_result(stored: dict[str, Any], *, previous_pass: bool | None = False) -> XComIterable[Any]:
    return XComIterable(read_handle(stored, previous_pass), previous_pass)


def handle_of(result: XComIterable[Any]) -> Handle:
    return result._handle


def refuse_gaps(sequence: object) -> None:
    """Raise if this is a result whose positions are not its items' indexes."""
    if isinstance(sequence, XComIterable) and (gaps := sequence._handle.items - len(sequence)):
        raise ValueError(
            f"zip() would pair the wrong rows: {gaps:,} of the items of {sequence._handle.task_id} left no result. "
            "Match them by index, with the result's items()"
        )


def _value(lines: SplitPage, position: int) -> Any:
    return codec.decode(lines.texts[position - lines.positions.start])


def _items(pages: Pages) -> Iterator[tuple[int, Any]]:
    for lines in pages:
        yield from zip(lines.page.indexes(), map(codec.decode, lines.texts), strict=True)


def _passed_on(result: XComIterable[Any]) -> tuple[Any, str, int, bool]:
    """For Airflow's serde. An item's result has its pages inline, since a checkpoint outlasts the try's XComs."""
    whole = result._handle, result._values, result._failures
    if (ti := PUSHING.get()) is None:
        return passing.copied_inline(*whole), RESULT_CLASS, 1, True
    if ti.id not in result._copies:  # One push may serialize a value several times.
        result._copies[ti.id] = passing.copied_to(ti, *whole)
    return result._copies[ti.id], RESULT_CLASS, 1, True


xcoms.register_serializer(RESULT_CLASS, _passed_on)
