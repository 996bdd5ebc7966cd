"""Cutting a column of encoded values into pages, and storing them."""

from __future__ import annotations

import secrets
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import msgspec

from taskiter_runner.core.indexes import runs_of
from taskiter_runner.sdk import xcoms
from taskiter_runner.storage.keys import PAGE_KEY, RECORDS_KEY
from taskiter_runner.storage.xcom_access import XComWriter
from taskiter_runner.storage.results.format import PAGE_FIELDS, VERSION, Page, Part

PAGE_BYTES = 512 * 1024
"""Before it is packed."""
PAGE_VALUES = 50_000
PAGE_NOTES = 8_000
"""So many short notes make one piece."""
INLINE_BYTES = 8 * 1024
"""A column up to this size goes inside its handle, which saves a request on each side."""


class PartWriter:
    """Takes values in index order. For one thread."""

    def __init__(self, parcels: XComWriter, *, for_notes: bool = False) -> None:
        name = f"{RECORDS_KEY if for_notes else PAGE_KEY}.{secrets.token_hex(6)}"
        self._part = Part(parcels.ti.task_id, name, [])
        self._parcels = parcels
        self._most = PAGE_NOTES if for_notes else PAGE_VALUES
        # An account bypasses the XCom backend, and users' values must not.
        self._may_inline = for_notes or xcoms.is_default_backend()
        self._indexes: list[int] = []
        self._texts: list[str] = []
        self._bytes = 0

    def add(self, indexes: Sequence[int], texts: Sequence[str]) -> None:
        self._indexes += indexes
        self._texts += texts
        self._bytes += sum(map(len, texts)) + len(texts)
        while len(self._texts) > self._most or (self._bytes > PAGE_BYTES and len(self._texts) > 1):
            self._store(self._cut())

    def finish(self, *, may_inline: bool = True) -> list[Part]:
        if self._texts:
            page = self._cut()
            is_small = len(self._part.counts) == 1 and len(page.values) + 8 * len(page.runs) < INLINE_BYTES
            if is_small and may_inline and self._may_inline:
                self._part.inline = [page]
            else:
                self._store(page)
        return [self._part] if self._part.counts else []

    def _cut(self) -> Page:
        count = min(len(self._texts), self._most)
        if self._bytes > PAGE_BYTES:
            count = max(1, bisect_right(list(accumulate(len(text) + 1 for text in self._texts[:count])), PAGE_BYTES))
        part, indexes = self._part, self._indexes[:count]
        page = Page(VERSION, f"{part.name}.{len(part.counts)}", runs_of(indexes), "\n".join(self._texts[:count]))
        part.counts.append(count)
        part.firsts.append(indexes[0])
        del self._indexes[:count], self._texts[:count]
        self._bytes -= len(page.values) + 1
        return page

    def _store(self, page: Page) -> None:
        stored = {**msgspec.structs.asdict(page), "runs": list(map(list, page.runs))}  # Only JSON's own types.
        self._parcels.put(page.name, stored, keep=PAGE_FIELDS)
