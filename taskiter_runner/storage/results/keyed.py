"""
The XComs that items push, as a result for each key.

Each has segments and a handle of its own, which costs requests. So where there are many keys, as when each item returns
a dict with its own, one result holds them all: an item's value in it is a JSON object of its encoded values.
"""

from __future__ import annotations

import heapq
import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any

from msgspec.structs import replace

from taskiter_runner.core.outcome_block import HAS_PUSHES, OWES_FLUSH, OutcomeBlock
from taskiter_runner.storage.keys import COMBINED_KEY
from taskiter_runner.storage.results import pieces, writer
from taskiter_runner.storage.results.entries import Entries
from taskiter_runner.storage.results.fetching import fetch_for
from taskiter_runner.storage.results.format import Handle, Link
from taskiter_runner.storage.results.merging import reader_of
from taskiter_runner.storage.results.pieces import INLINE_BYTES
from taskiter_runner.storage.results.reader import Fetch, PartReader
from taskiter_runner.storage.segments import MOST_BYTES, MOST_ROWS
from taskiter_runner.storage.xcom_access import XComWriter

MOST_SEPARATE = 100

ByKey = dict[str, list[Link]]

_last_read: dict[tuple[str, ...], dict[str, OutcomeBlock]] = {}
"""By the names of its links, one combined result, so that a task may ask for each of its keys."""


def write(
    xcoms: XComWriter, pushes: Iterable[tuple[int, dict[str, str]]], *, combines: bool, may_inline: bool
) -> ByKey:
    """:param pushes: In order, each item's index and its encoded values."""
    links: ByKey = defaultdict(list)
    blocks: dict[str, OutcomeBlock] = defaultdict(lambda: OutcomeBlock([]))
    sizes: dict[str, int] = defaultdict(int)
    for index, pushed in pushes:
        for key, text in ({COMBINED_KEY: json.dumps(pushed)} if combines and pushed else pushed).items():
            if sizes[key] and (sizes[key] + len(text) > MOST_BYTES or len(blocks[key]) == MOST_ROWS):
                links[key] += writer.store_block(xcoms, blocks.pop(key), "values")
                sizes[key] = 0
            blocks[key].indexes.append(index)
            blocks[key].values.append(text)
            sizes[key] += len(text)
    for key, block in blocks.items():
        inline = INLINE_BYTES if may_inline and not links[key] else 0
        links[key] += writer.store_block(xcoms, block, "values", inline_up_to=inline)
    return dict(links)


def as_combined(xcoms: XComWriter, by_key: ByKey, fetch: Fetch) -> ByKey:
    """Return them as one, which is stored here unless they are that already."""
    if COMBINED_KEY in by_key:
        return by_key
    texts = (zip(reader_of(links, fetch, "values").texts(), repeat(key)) for key, links in by_key.items())
    return write(xcoms, _by_item(heapq.merge(*texts)), combines=True, may_inline=False)


def handle_for(key: str, combined: Handle) -> Handle | None:
    """Return the handle that a key would have had, given the combined one. None if no item pushed it."""
    if (by_key := _last_read.get(names := tuple(link.name or str(link.inline) for link in combined.values))) is None:
        by_key = defaultdict(lambda: OutcomeBlock([]))
        for index, line in reader_of(combined.values, fetch_for(combined), "values").texts():
            for each, text in json.loads(line).items():
                by_key[each].indexes.append(index)
                by_key[each].values.append(text)
        _last_read.clear()
        _last_read[names] = by_key
    return (
        replace(combined, values=pieces.inline_links(combined.task_id, by_key[key], "values"))
        if key in by_key
        else None
    )


def whole_blocks(result: Handle, pushed: ByKey, fetch: Fetch) -> Iterator[OutcomeBlock]:
    """Yield the rows of an account with all their columns, holding one segment of each part at a time."""
    entries = Entries(result, fetch)
    by_key = {key: reader_of(links, fetch, "values") for key, links in pushed.items()}
    for state, reader in entries.records.items():
        values, inputs = entries.values if state == "success" else None, entries.inputs.get(state)  # type: ignore[arg-type]
        readers = list(filter(None, [values, inputs, *by_key.values()]))
        for records in reader:
            indexes, start = records.indexes, 0
            while start < len(indexes):
                beyond = min(filter(None, [each.reach(indexes[start], 1) for each in readers]), default=indexes[-1] + 1)
                block = records.cut(start, start := bisect_left(indexes, beyond, start + 1))
                block.values, block.inputs = (each.texts_at(block.indexes) if each else [] for each in (values, inputs))
                yield _with_pushes(block.without_flags(OWES_FLUSH | HAS_PUSHES), by_key)


def _with_pushes(block: OutcomeBlock, by_key: dict[str, PartReader]) -> OutcomeBlock:
    for key, reader in by_key.items():
        for at, text in enumerate(reader.texts_at(block.indexes)):
            if text is not None:
                more = json.loads(text) if key == COMBINED_KEY else {key: text}
                block.put("pushes", at, (block.pushes[at] or {}) | more if block.pushes else more)
                block.flag(at, HAS_PUSHES)
    return block


def _by_item(lines: Iterable[tuple[tuple[int, str], str]]) -> Iterator[tuple[int, dict[str, Any]]]:
    for index, own in groupby(((index, key, text) for (index, text), key in lines), itemgetter(0)):
        yield index, {key: text for _, key, text in own}
