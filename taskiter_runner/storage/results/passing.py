"""Serializing a result that a task passes on. Its pages are copied, so that it outlives a clear of its producer."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from taskiter_runner.storage.xcom_access import XComWriter
from taskiter_runner.storage.results.format import HANDLE_FIELDS, VERSION, Handle, Page, Part, to_stored
from taskiter_runner.storage.results.pages import Fetch, Pages
from taskiter_runner.storage.results.writer import PartWriter


def copied_inline(handle: Handle, fetch: Fetch) -> Any:
    """Return a handle with every page inside it."""

    def inline(parts: list[Part], _for_notes: bool) -> list[Part]:
        read = list(Pages(parts, fetch))
        copies = [replace(lines.page, version=VERSION, name=f"inline.{number}") for number, lines in enumerate(read)]
        return [Part(handle.task_id, "inline", [len(lines.texts) for lines in read], copies)] if read else []

    return to_stored(_copied(handle, inline))


def copied_to(ti: Any, handle: Handle, fetch: Fetch) -> Any:
    """Store the pages as XComs of a task instance, and return a small handle for them."""
    parcels = XComWriter(ti)

    def copy(parts: list[Part], for_notes: bool) -> list[Part]:
        writer = PartWriter(parcels, for_notes=for_notes)
        for lines in Pages(parts, fetch):
            writer.add(list(lines.page.indexes()), lines.texts)
        return writer.finish()

    copied = replace(_copied(handle, copy), dag_id=ti.dag_id, run_id=ti.run_id, task_id=ti.task_id)
    return parcels.shrunk(to_stored(copied), keep=HANDLE_FIELDS)


def as_part(handle: Handle, failures: Sequence[tuple[int, str | None, str]]) -> list[Part]:
    """Return failures as a handle without notes has them."""
    lines = "\n".join(json.dumps([label, error]) for _, label, error in failures)
    page = Page(VERSION, "inline.0", [(index, 1) for index, _, _ in failures], lines)
    return [Part(handle.task_id, "inline", [len(failures)], [page])] if failures else []


def _copied(handle: Handle, copy: Callable[[list[Part], bool], list[Part]]) -> Handle:
    return replace(
        handle,
        version=VERSION,
        try_number=None,
        map_index=None,
        parts=copy(handle.parts, False),
        failures=copy(handle.failures, False),
        notes=handle.notes and {state: copy(parts, True) for state, parts in handle.notes.items()},
        inputs={state: copy(parts, False) for state, parts in handle.inputs.items()},
    )
