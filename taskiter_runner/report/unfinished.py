"""Names the items that have been read and have no outcome yet. No record has those."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterable, Mapping
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING

import msgspec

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


class Unfinished:
    """Any thread may call any method. It holds a block only for as long as a call or a queue does."""

    def __init__(self, labels: Labels, *, has_previews: bool) -> None:
        self._labels = labels
        self._has_previews = has_previews
        self._blocks: dict[int, Block] = {}
        """By index, in the order of reading."""

    def add(self, items: Block) -> None:
        self._blocks.update(dict.fromkeys(items.indexes, items))

    def remove(self, indexes: Iterable[int]) -> None:
        deque(map(self._blocks.pop, indexes, repeat(None)), 0)

    def let_go(self, indexes: Iterable[int]) -> None:
        """For items that will not start in this try. Only a few stay named."""
        if len(self._blocks) > MAX_LISTED:
            self.remove(indexes)

    def listed(self, running: Container[int], retries: Mapping[int, DueRetry], now: float) -> list[UnfinishedItem]:
        """Return those that wait for a retry and those that were read first, in index order."""
        blocks, found, room = self._blocks.copy(), [], MAX_LISTED_BYTES
        for index in islice(dict.fromkeys(chain(filter(blocks.__contains__, retries), blocks)), MAX_LISTED):
            item = self._named(blocks[index], index)
            if retry := retries.get(index):
                item.attempts, item.error = retry.attempts, shortened(retry.error)
                item.retry_in = round(retry.at - now, 3)
            item.is_running = index in running
            if (room := room - len(msgspec.json.encode(item))) < 0:
                break
            found.append(item)
        return sorted(found, key=lambda item: item.index)

    def _named(self, block: Block, index: int) -> UnfinishedItem:
        at = block.indexes.index(index)
        arguments, key = block.arguments[at], block.keys[at] if block.keys else None
        label = one_line(self._labels.of(arguments, block.labels[at] if block.labels else None, None))
        is_nameless = key is None and label is None and self._has_previews
        return UnfinishedItem(index, key, label, previews.preview(arguments) if is_nameless else None)
