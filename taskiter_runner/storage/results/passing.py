"""Serializing a result that a task passes on. Its values are copied, so that it outlives a clear of its producer."""

from __future__ import annotations

import secrets
from typing import Any

import msgspec

from taskiter_runner.storage.parcels import Parcels
from taskiter_runner.storage.results.format import HANDLE_FIELDS, VERSION, Handle, Part, to_stored
from taskiter_runner.storage.results.pages import Pages
from taskiter_runner.storage.results.writer import PartWriter, store_page


def copied_inline(handle: Handle, values: Pages, failures: Pages) -> Any:
    """Return a handle with every page inside it."""

    def inline(pages: Pages, name: str) -> list[Part]:
        read = list(pages)
        copies = [
            msgspec.structs.replace(lines.page, version=VERSION, name=f"{name}.{number}")
            for number, lines in enumerate(read)
        ]
        return [Part(handle.task_id, name, [len(lines.texts) for lines in read], copies)] if read else []

    parts = {"parts": inline(values, "values"), "failures": inline(failures, "failures")}
    return to_stored(msgspec.structs.replace(handle, version=VERSION, **parts))


def copied_to(ti: Any, handle: Handle, values: Pages, failures: Pages) -> Any:
    """Store the pages as XComs of a task instance, and return a small handle for them."""
    parcels, token = Parcels(ti), secrets.token_hex(6)

    def copy(pages: Pages, number: int) -> list[Part]:
        writer = PartWriter(ti.task_id, f"taskiter.page.{token}.{number}", lambda page: store_page(parcels, page))
        for lines in pages:
            for index, text in zip(lines.page.indexes(), lines.texts, strict=True):
                writer.add(index, text)
        return writer.finish()

    copied = Handle(VERSION, ti.dag_id, ti.run_id, ti.task_id, handle.items, copy(values, 0), copy(failures, 1))
    return parcels.shrunk(to_stored(copied), keep=HANDLE_FIELDS)
