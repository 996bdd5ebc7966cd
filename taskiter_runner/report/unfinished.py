"""Names the items that have been read and have no outcome yet. No record has those."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Container, Iterable, Mapping
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from taskiter_runner.core.block import Block
from taskiter_runner.items import previews
from taskiter_runner.items.labels import Labels
from taskiter_runner.report.causes import shortened
from taskiter_runner.report.format import UnfinishedItem
from taskiter_runner.sdk.masking import one_line

if TYPE_CHECKING:
    from taskiter_runner.engine.running import DueRetry

MAX_LISTED = 500
MAX_LISTED_BYTES = 40_000
MOST_BLOCKS = 16
"""Of older ones only names are held. An item that ``stop_after`` leaves never ends, and its block may be large."""
MOST_NAMED = 5_000
"""About so many of those. Further ones are forgotten."""


class Unfinished:
    """Any thread may call any method."""

    def __init__(self, labels: Labels, *, has_previews: bool) -> None:
        self._labels = labels
        self._has_previews = has_previews
        self._items: dict[int, Block | UnfinishedItem] = {}
        """By index, in the order of reading."""
        self._recent: deque[list[int]] = deque()
        """The indexes of the blocks that may be held."""
        self._lock = threading.Lock()

    def add(self, items: Block) -> None:
        if not items:
            return
        with self._lock:
            self._items.update(dict.fromkeys(items.indexes, items))
            self._recent.append(items.indexes)
            if len(self._recent) > MOST_BLOCKS:
                self._let_go(self._recent.popleft())

    def remove(self, indexes: Iterable[int]) -> None:
        with self._lock:
            deque(map(self._items.pop, indexes, repeat(None)), 0)

    def listed(self, running: Container[int], retries: Mapping[int, DueRetry], now: float) -> list[UnfinishedItem]:
        """Return those that wait for a retry and those that were read first, in index order."""
        with self._lock:
            first = dict.fromkeys(chain(islice(retries, MAX_LISTED), islice(self._items, MAX_LISTED)))
            known = {index: self._items.get(index) or UnfinishedItem(index) for index in islice(first, MAX_LISTED)}
        found, room = [], MAX_LISTED_BYTES
        for index, each in known.items():
            item = replace(self._named(each, index), is_running=index in running)
            if retry := retries.get(index):
                item.attempts, item.error = retry.attempts, shortened(retry.error)
                item.retry_in = round(retry.at - now, 3)
            if (room := room - len(msgspec.json.encode(item))) < 0:
                break
            found.append(item)
        return sorted(found, key=lambda item: item.index)

    def _let_go(self, indexes: list[int]) -> None:
        older = len(self._items) - sum(map(len, self._recent)) - len(indexes)
        for count, index in enumerate(list(filter(self._items.__contains__, indexes))):
            if older + count < MOST_NAMED:
                self._items[index] = self._named(self._items[index], index)
            else:
                del self._items[index]

    def _named(self, known: Block | UnfinishedItem, index: int) -> UnfinishedItem:
        if isinstance(known, UnfinishedItem):
            return known
        at = known.indexes.index(index)
        arguments, key = known.arguments[at], known.keys[at] if known.keys else None
        label = one_line(self._labels.of(arguments, known.labels[at] if known.labels else None, None))
        is_nameless = key is None and label is None and self._has_previews
        return UnfinishedItem(index, key, label, previews.preview(arguments) if is_nameless else None)
