"""Serializing a result that a task passes on. Its segments are copied, so that it outlives a clear of its producer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.storage.results import pieces, writer
from taskiter_runner.storage.results.format import HANDLE_FIELDS, VERSION, Handle, Link, to_stored
from taskiter_runner.storage.results.merging import reader_of
from taskiter_runner.storage.results.reader import Fetch
from taskiter_runner.storage.segments import Part
from taskiter_runner.storage.xcom_access import XComWriter


def copied_inline(handle: Handle, fetch: Fetch) -> Any:
    """Return a handle with every segment inside it."""
    return to_stored(_copied(handle, fetch, lambda block, part, _: pieces.inline_links(handle.task_id, block, part)))


def copied_to(ti: Any, handle: Handle, fetch: Fetch) -> Any:
    """Store the segments as XComs of a task instance, and return a small handle for them."""
    xcoms = XComWriter(ti)
    copied = _copied(
        handle,
        fetch,
        lambda block, part, alone: writer.store_block(xcoms, block, part, inline_up_to=pieces.INLINE_BYTES * alone),
    )
    copied = replace(copied, dag_id=ti.dag_id, run_id=ti.run_id, task_id=ti.task_id)
    return xcoms.shrunk(to_stored(copied), keep=HANDLE_FIELDS)


def _copied(handle: Handle, fetch: Fetch, store: Callable[[OutcomeBlock, Part, bool], list[Link]]) -> Handle:
    def copy(links: list[Link], part: Part) -> list[Link]:
        return [link for block in reader_of(links, fetch, part) for link in store(block, part, len(links) == 1)]

    return replace(
        handle,
        version=VERSION,
        try_number=None,
        map_index=None,
        values=copy(handle.values, "values"),
        records={state: copy(links, "records") for state, links in handle.records.items()},
        inputs={state: copy(links, "inputs") for state, links in handle.inputs.items()},
    )
