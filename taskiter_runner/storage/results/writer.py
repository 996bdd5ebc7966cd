"""Cutting a sequence of encoded values into pages, and storing them."""

from __future__ import annotations

from collections.abc import Callable

import msgspec

from taskiter_runner.storage.parcels import Parcels
from taskiter_runner.storage.results.format import PAGE_FIELDS, VERSION, Page, Part

PAGE_BYTES = 512 * 1024
"""Before it is packed."""
PAGE_VALUES = 50_000
INLINE_BYTES = 8 * 1024
"""A result up to this size goes inside its handle, which saves a request on each side."""


class PartWriter:
    """Takes values in index order. For one thread."""

    def __init__(self, task_id: str, name: str, store: Callable[[Page], None]) -> None:
        self._part = Part(task_id, name, [])
        self._store = store
        self._texts: list[str] = []
        self._firsts: list[tuple[int, int]] = []
        """For each run of consecutive indexes: the first of them, and its place in `_texts`."""
        self._next_index = -1
        self._bytes = 0

    def add(self, index: int, text: str) -> None:
        if self._texts and (self._bytes + len(text) > PAGE_BYTES or len(self._texts) == PAGE_VALUES):
            self._store(self._cut())
        if index != self._next_index:
            self._firsts.append((index, len(self._texts)))
        self._next_index = index + 1
        self._texts.append(text)
        self._bytes += len(text) + 1

    def finish(self) -> list[Part]:
        if not self._texts:
            return []
        if self._part.counts or self._bytes + 8 * len(self._firsts) > INLINE_BYTES:
            self._store(self._cut())
        else:
            self._part.inline = [self._cut()]
        return [self._part]

    def _cut(self) -> Page:
        ends = [place for _, place in self._firsts[1:]] + [len(self._texts)]
        runs = [(first, end - place) for (first, place), end in zip(self._firsts, ends, strict=True)]
        page = Page(VERSION, f"{self._part.name}.{len(self._part.counts)}", runs, "\n".join(self._texts))
        self._part.counts.append(len(self._texts))
        self._texts, self._firsts, self._next_index, self._bytes = [], [], -1, 0
        return page


def store_page(parcels: Parcels, page: Page) -> None:
    stored = {**msgspec.structs.asdict(page), "runs": list(map(list, page.runs))}  # Only JSON's own types.
    parcels.put(page.name, stored, keep=PAGE_FIELDS)
