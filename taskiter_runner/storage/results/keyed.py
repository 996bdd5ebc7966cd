"""
The XComs that items push, as columns by key.

Each key has a column and a handle of its own, which costs requests. So where there are many keys, as when each item
returns a dict with its own, one column holds them all: an item's line is a JSON object of its encoded values.
"""

from __future__ import annotations

import heapq
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any

from msgspec.structs import replace

from taskiter_runner.core.indexes import runs_of
from taskiter_runner.storage.keys import COMBINED_KEY
from taskiter_runner.storage.xcom_access import XComWriter
from taskiter_runner.storage.results.fetching import fetch_for
from taskiter_runner.storage.results.format import VERSION, Handle, Page, Part
from taskiter_runner.storage.results.pages import Fetch, Pages
from taskiter_runner.storage.results.writer import PartWriter

MOST_SEPARATE = 100

Columns = dict[str, list[Part]]

_last_read: dict[tuple[str, ...], dict[str, list[tuple[int, str]]]] = {}
"""By the names of its parts, one combined column, so that a task may ask for each of its keys."""


def write(
    parcels: XComWriter, pushes: Iterable[tuple[int, dict[str, str]]], *, combines: bool, may_inline: bool
) -> Columns:
    """:param pushes: In order, each item's index and its encoded values."""
    writers: dict[str, PartWriter] = defaultdict(lambda: PartWriter(parcels))
    for index, pushed in pushes:
        for key, text in ({COMBINED_KEY: json.dumps(pushed)} if combines and pushed else pushed).items():
            writers[key].add([index], [text])
    return {key: writer.finish(may_inline=may_inline) for key, writer in writers.items()}


def as_combined(parcels: XComWriter, columns: Columns, fetch: Fetch) -> Columns:
    """Return the columns as one, which is stored here unless they are that already."""
    if COMBINED_KEY in columns:
        return columns
    lines = heapq.merge(*(zip(Pages(parts, fetch).items(), repeat(key)) for key, parts in columns.items()))
    return write(parcels, _by_item(lines), combines=True, may_inline=False)


def pushed_by(index: int, columns: dict[str, Pages]) -> dict[str, str]:
    found = {key: text for key, pages in columns.items() if (text := pages.find(index)) is not None}
    return json.loads(found[COMBINED_KEY]) if COMBINED_KEY in found else found


def handle_for(key: str, combined: Handle) -> Handle | None:
    """Return the handle that a key would have had, given that of the combined column. None if no item pushed it."""
    if (by_key := _last_read.get(names := tuple(part.name for part in combined.parts))) is None:
        by_key = {}
        for index, line in Pages(combined.parts, fetch_for(combined)).items():
            for each, text in json.loads(line).items():
                by_key.setdefault(each, []).append((index, text))
        _last_read.clear()
        _last_read[names] = by_key
    if key not in by_key:
        return None
    indexes, texts = zip(*by_key[key], strict=True)
    page = Page(VERSION, "inline.0", runs_of(list(indexes)), "\n".join(texts))
    return replace(combined, parts=[Part(combined.task_id, "inline", [len(texts)], [page])])


def _by_item(lines: Iterable[tuple[tuple[int, str], str]]) -> Iterator[tuple[int, dict[str, Any]]]:
    for index, own in groupby(((index, key, text) for (index, text), key in lines), itemgetter(0)):
        yield index, {key: text for _, key, text in own}
