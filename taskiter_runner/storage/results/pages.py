"""Finding, fetching and checking the pages of a result."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import msgspec

from taskiter_runner.sdk.background import ReadingLock
from taskiter_runner.storage.parcels import Holder
from taskiter_runner.storage.results.format import READABLE_VERSIONS, Handle, Page, Part, ResultUnavailable


class SplitPage(NamedTuple):
    """A page, split."""

    positions: range
    page: Page
    texts: list[str]


class Pages:
    """The values of some parts as one sequence of encoded lines. One page is held. Any thread may read."""

    def __init__(self, handle: Handle, parts: list[Part], *, previous_pass: bool | None) -> None:
        self._handle = handle
        self._previous_pass = previous_pass
        self._pages = [(part, number) for part in parts for number in range(len(part.counts))]
        self._starts = list(accumulate((count for part in parts for count in part.counts), initial=0))
        self._held: SplitPage | None = None
        self._fetching = ReadingLock()
        self.length = self._starts[-1]

    def __iter__(self) -> Iterator[SplitPage]:
        position = 0
        while position < self.length:
            yield (lines := self.around(position))
            position = lines.positions.stop

    def held(self, position: int) -> SplitPage | None:
        held = self._held
        return held if held is not None and position in held.positions else None

    def around(self, position: int) -> SplitPage:
        """Return the page that holds a position below `length`, or raise `ResultUnavailable`."""
        if held := self.held(position):
            return held
        with self._fetching:
            self._held = lines = self.held(position) or self._read(bisect_right(self._starts, position) - 1)
        return lines

    def _read(self, ordinal: int) -> SplitPage:
        part, number = self._pages[ordinal]
        name = f"{part.name}.{number}"
        positions = range(self._starts[ordinal], self._starts[ordinal + 1])
        try:
            page = part.inline[number] if part.inline else self._fetch(part.task_id, name)
            texts = page.values.split("\n")
            if page.version not in READABLE_VERSIONS or page.name != name:
                raise LookupError("it is from another run of that task")
            if not len(texts) == len(positions) == sum(count for _, count in page.runs):
                raise LookupError("it is damaged")
        except Exception as error:
            raise ResultUnavailable(
                f"page {number} of the result of {part.task_id} can't be read: {error}. "
                f"If {part.task_id} was cleared meanwhile, clear the tasks downstream of it too"
            ) from error
        return SplitPage(positions, page, texts)

    def _fetch(self, task_id: str, name: str) -> Page:
        holder = Holder(self._handle.dag_id, self._handle.run_id, task_id, self._previous_pass)
        return msgspec.convert(holder.get(name), Page)
