"""Storing the ledger's rows as results: one sequence for the return values, and one for each pushed key."""

from __future__ import annotations

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from airflow.sdk.configuration import conf
from airflow.sdk.exceptions import AirflowFailException, XComForMappingNotPushed

from taskiter_runner.items.parent import Parent
from taskiter_runner.sdk import xcoms
from taskiter_runner.sdk.assets import AssetEvents
from taskiter_runner.storage import rows
from taskiter_runner.storage.parcels import Parcels
from taskiter_runner.storage.results.format import HANDLE_FIELDS, VERSION, Handle, Page, Part, to_stored
from taskiter_runner.storage.results.writer import PartWriter, store_page


@dataclass
class Results:
    """What some items have left, with every page stored."""

    items: int
    skipped: int = 0
    failed: int = 0
    parts: dict[str, list[Part]] = field(default_factory=dict)
    """By XCom key."""
    failures: list[Part] = field(default_factory=list)
    assets: AssetEvents = field(default_factory=AssetEvents)


def write_parts(parent: Parent, in_order: Iterable[str], *, may_inline: bool = True) -> dict[str, list[Part]]:
    """Store the pages, and return the parts by XCom key."""
    token, parcels = secrets.token_hex(6), Parcels(parent.ti, parent.stop.check)

    def store(page: Page) -> None:
        store_page(parcels, page)

    def writer_for(key: str) -> PartWriter:
        if key not in writers:
            writers[key] = PartWriter(parent.ti.task_id, f"taskiter.page.{token}.{len(writers)}", store)
        return writers[key]

    writers: dict[str, PartWriter] = {}
    add_result = writer_for(xcoms.RETURN_KEY).add
    for row in in_order:
        index, _, value, extras = rows.read(row)
        if value != rows.SKIPPED and value != rows.NO_VALUE:
            add_result(index, value)
        if extras:
            for key, text in rows.pushed_in(extras):
                if key != xcoms.RETURN_KEY:
                    writer_for(key).add(index, text)
    parts = {key: writer.finish() for key, writer in writers.items()}
    if not may_inline:
        for part in chain.from_iterable(parts.values()):
            while part.inline:
                store(part.inline.pop())
    return parts


def push_pushed_keys(parent: Parent, results: Results) -> None:
    for key in results.parts.keys() - {xcoms.RETURN_KEY}:
        parent.stop.check()
        xcoms.push(parent.ti, key, _handle(parent, results, key))


def push_handles(parent: Parent, results: Results) -> None:
    """Make the results visible, the return value last."""
    push_pushed_keys(parent, results)
    length = sum(sum(part.counts) for part in results.parts.get(xcoms.RETURN_KEY, []))
    expanding = expanding_dependants(parent)
    if not (length or parent.node.do_xcom_push):
        if expanding:
            raise XComForMappingNotPushed
        return
    parent.stop.check()
    try:
        xcoms.push(
            parent.ti, xcoms.RETURN_KEY, _handle(parent, results, xcoms.RETURN_KEY), length if expanding else None
        )
    except Exception as error:
        if expanding and length > longest_expansion():
            raise AirflowFailException(
                f"{expanding} can't .expand() over the {length:,} results of {parent.name}, as [core] max_map_length "
                f"is {longest_expansion():,}. Use .iterate() there and clear {parent.name}: its finished items are kept"
            ) from error
        raise


def _handle(parent: Parent, results: Results, key: str) -> Any:
    ti, parts = parent.ti, results.parts.get(key, [])
    whole = Handle(VERSION, ti.dag_id, ti.run_id, parent.name, results.items, parts, results.failures)
    return Parcels(ti, parent.stop.check).shrunk(to_stored(whole), keep=HANDLE_FIELDS)


def expanding_dependants(parent: Parent) -> str:
    """Name the tasks and groups that expand over this task's result."""
    return ", ".join(dependant.node_id for dependant in parent.node.dag.get_task(parent.name).iter_mapped_dependants())


def longest_expansion() -> int:
    return int(conf.getint("core", "max_map_length", fallback=1024))
