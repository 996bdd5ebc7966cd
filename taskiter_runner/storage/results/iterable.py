"""`XComIterable`, the result of an iterated task."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from taskiter_runner.core.keys import Origin
from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.sdk import xcoms
from taskiter_runner.storage import codec
from taskiter_runner.storage.keys import PUSHING, RESULT_CLASS
from taskiter_runner.storage.results import passing
from taskiter_runner.storage.results.entries import AnyState, Entries, selected_by, selecting
from taskiter_runner.storage.results.fetching import fetch_for, whole_handle
from taskiter_runner.storage.results.format import Handle, add_links, marked, to_stored
from taskiter_runner.storage.results.merging import reader_of
from taskiter_runner.storage.results.reader import Fetch, Fetched
from taskiter_runner.storage.results.records import ItemRecord, Records
from taskiter_runner.storage.results.removals import removed_records
from taskiter_runner.storage.results.sequence import StoredSequence
from taskiter_runner.storage.xcom_access import XComOwner

T = TypeVar("T", covariant=True)


class ItemFailure(NamedTuple):
    """An item that failed within ``tolerated_failures``."""

    index: int  # type: ignore[assignment]
    label: str | None
    error: str


class XComIterable(StoredSequence[T]):
    """
    The results of an iterated task in index order, read a page at a time. Any thread may read it.

    Skipped and tolerated items have no value in it, so a position is an index only up to the first such gap.
    Airflow makes these; there is no public constructor.
    """

    __module__ = "taskiter_runner"  # Stored values name the class by this path.

    def __init__(
        self,
        handles: Sequence[Handle],
        fetch: Fetch,
        stored: Any = None,
        removed: Callable[[], Records[T]] | None = None,
    ) -> None:
        """
        :param handles: One, or one for each pass of a loop.
        :param stored: The value that the one was read from.
        :param removed: Gives those records, where there is no Airflow to ask.
        """
        self._stored, self._removed = stored, removed
        self._handles = handles
        self._fetch = fetch
        links = [link for number, each in enumerate(handles) for link in marked(each.values, loop_pass=number)]
        self._values = reader_of(links, fetch, "values")
        self._copies: dict[Any, Any] = {}
        """The handle of the copy that a task instance has made to pass it on, by the instance's id."""

    def __len__(self) -> int:
        return self._values.length

    def __iter__(self) -> Iterator[T]:
        for block in self._values:
            yield from _decoded(block)

    def items(self) -> Iterator[tuple[int, T]]:
        """Yield ``(index, value)``, where the index is that of the item which gave the value."""
        return ((index, codec.decode(text)) for index, text in self._values.texts())

    def records(self, state: AnyState | None = None, *, fresh: bool | None = None) -> Sequence[ItemRecord[T]]:
        """Return a lazy sequence of every item's record in index order, or of some, as for `records`."""
        handle, (state, fresh) = self._handles[0], selected_by(selecting(state, fresh))
        if state == "removed" and self._removed:
            return self._removed()
        if state == "removed":
            return removed_records(XComOwner(handle.dag_id, handle.run_id, handle.task_id), has_result=True)
        return Records(handle.task_id, self._entries(), state, fresh=fresh)

    @property
    def failures(self) -> list[ItemFailure]:
        """The items that failed within ``tolerated_failures``, in index order: ``index``, ``label`` and ``error``."""
        failed = (entry for entries in self._entries() for entry in entries.all("failed"))
        return [ItemFailure(entry.index, entry.label, str(entry.fault)) for entry in failed]

    async def aget(self, position: int) -> T:
        """Return ``self[position]`` without blocking the event loop."""
        position = self._checked(position)
        return _value(await self._page_around(position), position)  # type: ignore[no-any-return]

    async def __aiter__(self) -> AsyncIterator[T]:
        position = 0
        while position < len(self):
            positions, block = await self._page_around(position)
            for value in _decoded(block):
                yield value
            position = positions.stop

    def __repr__(self) -> str:
        return f"<XComIterable of {len(self):,} from {self._handles[0].task_id}>"

    @staticmethod
    def deserialize(data: dict[str, Any], version: int) -> XComIterable[Any]:
        """For Airflow's serde."""
        return open_result(data, previous_pass=None)

    def _at(self, position: int) -> T:
        return _value(self._values.around(position), position)  # type: ignore[no-any-return]

    def _origins(self) -> Callable[[int], Origin] | None:
        handle, values = self._handles[0], self._values
        if len(self._handles) > 1:  # Their keys would repeat.
            return None

        def index_at(position: int) -> int:
            block, at = values.at(position)
            return block.indexes[at]

        if handle.has_names:
            (entries,) = self._entries()
            return lambda position: entries.of(index_at(position)).origin
        return None if handle.items == len(self) else lambda position: (index_at(position), None)

    def _entries(self) -> list[Entries]:
        return [Entries(handle, self._fetch) for handle in self._handles]

    async def _page_around(self, position: int) -> Fetched:
        return self._values.held(position) or await xcoms.awaited(self._values.around, position)


def open_result(stored: dict[str, Any], *, previous_pass: bool | None = False) -> XComIterable[Any]:
    handle, whole = whole_handle(stored, previous_pass)
    return XComIterable([handle], fetch_for(handle, previous_pass), whole)


def handle_of(result: XComIterable[Any]) -> Handle:
    """For the passes of a loop, whose indexes repeat, it has only their values, successes and failures."""
    first, *others = result._handles
    if not others:
        return first
    whole = Handle(
        first.version, first.dag_id, first.run_id, first.task_id, sum(each.items for each in result._handles)
    )
    for number, each in enumerate(result._handles):
        add_links(whole, msgspec.structs.replace(each, inputs={}, has_names=False, rest="skipped"), loop_pass=number)
    return whole


def stored_form_of(result: XComIterable[Any]) -> Any:
    """Return what tells it from any other result without reading a value: it names the try that stored those."""
    return result._stored or to_stored(handle_of(result))


def value_at_index(result: XComIterable[Any], index: int) -> Any:
    """Past a gap, an index is not a position. None if the item left no value."""
    return None if (text := result._values.text_of(index)) is None else codec.decode(text)


def refuse_gaps(sequence: object) -> None:
    """Raise if this is a result whose positions are not its items' indexes."""
    if isinstance(sequence, XComIterable) and (gaps := (handle := handle_of(sequence)).items - len(sequence)):
        raise ValueError(
            f"zip() would pair the wrong rows: {gaps:,} of the items of {handle.task_id} left no result. "
            "Match them by key, with the result's records()"
        )


def _value(fetched: Fetched, position: int) -> Any:
    return codec.decode(fetched.block.values[position - fetched.positions.start] or "")


def _decoded(block: OutcomeBlock) -> Iterator[Any]:
    return map(codec.decode, filter(None, block.values))


def _passed_on(result: XComIterable[Any]) -> tuple[Any, str, int, bool]:
    """For Airflow's serde. An item's result has its segments inline, since a checkpoint outlasts the try's XComs."""
    handle = handle_of(result)
    if (ti := PUSHING.get()) is None:
        return passing.copied_inline(handle, result._fetch), RESULT_CLASS, 1, True
    if ti.id not in result._copies:  # One push may serialize a value several times.
        result._copies[ti.id] = passing.copied_to(ti, handle, result._fetch)
    return result._copies[ti.id], RESULT_CLASS, 1, True


xcoms.register_serializer(RESULT_CLASS, _passed_on)
