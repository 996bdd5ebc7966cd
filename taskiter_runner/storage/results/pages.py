"""Finding, fetching and checking the pages of one column: a result's values, or some items' notes or inputs."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from taskiter_runner.sdk.background import ReadingLock
from taskiter_runner.storage.results.format import READABLE_VERSIONS, Page, Part, ResultUnavailable

Fetch = Callable[[str, str], Any]
"""From a task id and a key to the page that is stored there, whole."""

_FIRST = itemgetter(0)


class SplitPage(NamedTuple):
    positions: range
    page: Page
    texts: list[str]
    run_starts: list[int]
    """Where in `texts` each of the page's runs begins."""


class Pages:
    """The values of some parts as one sequence of encoded lines. One page is held. Any thread may read."""

    def __init__(self, parts: list[Part], fetch: Fetch) -> None:
        self._fetch = fetch
        self._pages = [(part, number) for part in parts for number in range(len(part.counts))]
        self._starts = list(accumulate((count for part in parts for count in part.counts), initial=0))
        self._firsts = [part.firsts[number] if part.firsts else None for part, number in self._pages]
        self._held: SplitPage | None = None
        self._fetching = ReadingLock()
        self.length = self._starts[-1]

    def __iter__(self) -> Iterator[SplitPage]:
        position = 0
        while position < self.length:
            yield (lines := self.around(position))
            position = lines.positions.stop

    def items(self) -> Iterator[tuple[int, str]]:
        for lines in self:
            yield from zip(lines.page.indexes(), lines.texts, strict=True)

    def between(self, indexes: range, may_match: Callable[[str], bool] | None = None) -> Iterator[tuple[int, str]]:
        """Yield the lines of some indexes, reading a page only when it is reached."""
        for ordinal in range(max(0, self._ordinal_of(indexes.start)), self._ordinal_of(indexes.stop - 1) + 1):
            lines = self.around(self._starts[ordinal])
            if may_match is None or may_match(lines.page.values):
                for index, line in zip(lines.page.indexes(), lines.texts, strict=True):
                    if index in indexes and (may_match is None or may_match(line)):
                        yield index, line

    def reach(self, index: int, pages: int) -> int | None:
        """Return the first index beyond so many pages from this index on, if there is one."""
        beyond = max(0, self._ordinal_of(index)) + pages
        return self._first_index(beyond) if beyond < len(self._pages) else None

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

    def at(self, position: int) -> tuple[int, str]:
        """Return the index and the line at a position."""
        lines = self.around(position)
        run = bisect_right(lines.run_starts, within := position - lines.positions.start) - 1
        return lines.page.runs[run][0] + within - lines.run_starts[run], lines.texts[within]

    def find(self, index: int) -> str | None:
        """Return an index's line, if it has one."""
        lines = self._held
        if lines is None or not lines.page.runs[0][0] <= index < sum(lines.page.runs[-1]):
            if (ordinal := self._ordinal_of(index)) < 0:
                return None
            lines = self.around(self._starts[ordinal])
        first, count = lines.page.runs[run := bisect_right(lines.page.runs, index, key=_FIRST) - 1]
        return lines.texts[lines.run_starts[run] + index - first] if index < first + count else None

    def _ordinal_of(self, index: int) -> int:
        """Return that of the last page that begins at or before an index, or -1."""
        return bisect_right(range(len(self._pages)), index, key=self._first_index) - 1

    def _first_index(self, ordinal: int) -> int:
        if (first := self._firsts[ordinal]) is None:
            first = self._firsts[ordinal] = self.around(self._starts[ordinal]).page.runs[0][0]
        return first

    def _read(self, ordinal: int) -> SplitPage:
        part, number = self._pages[ordinal]
        name = f"{part.name}.{number}"
        positions = range(self._starts[ordinal], self._starts[ordinal + 1])
        try:
            page = part.inline[number] if part.inline else msgspec.convert(self._fetch(part.task_id, name), Page)
            texts = page.values.split("\n")
            *run_starts, count = accumulate((count for _, count in page.runs), initial=0)
            if page.version not in READABLE_VERSIONS or page.name != name:
                raise LookupError("it is from another run of that task")
            if not len(texts) == len(positions) == count:
                raise LookupError("it is damaged")
        except Exception as error:
            raise ResultUnavailable(
                f"page {number} of the result of {part.task_id} can't be read: {error}. "
                f"If {part.task_id} was cleared meanwhile, clear the tasks downstream of it too"
            ) from error
        return SplitPage(positions, page, texts, run_starts)
