"""Making results visible: one handle for the return values, and one for each pushed key."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from airflow.sdk.configuration import conf
from airflow.sdk.exceptions import AirflowFailException, XComForMappingNotPushed
from msgspec.structs import replace

from taskiter_runner.items.parent import Parent
from taskiter_runner.sdk import xcoms
from taskiter_runner.sdk.assets import AssetEvents
from taskiter_runner.storage import finals
from taskiter_runner.storage.results.format import HANDLE_FIELDS, VERSION, Handle, Link, to_stored
from taskiter_runner.storage.xcom_access import XComWriter


@dataclass
class Results:
    """What some items have left, with every segment stored."""

    handle: Handle
    """That of their return values."""
    pushed: dict[str, list[Link]] = field(default_factory=dict)
    """By XCom key."""
    skipped: int = 0
    failed: int = 0
    assets: AssetEvents = field(default_factory=AssetEvents)
    skipped_steps: list[str] = field(default_factory=list)
    succeeded_steps: list[str] = field(default_factory=list)
    """Those of a group that have ended so for some item."""

    @classmethod
    def empty(cls, parent: Parent, items: int = 0) -> Results:
        return cls(Handle(VERSION, parent.ti.dag_id, parent.ti.run_id, parent.name, items))


def push_pushed_keys(parent: Parent, results: Results) -> None:
    for key, links in results.pushed.items():
        parent.stop.check()
        finals.push(parent.ti, key, _shrunk(parent, replace(results.handle, values=links)))


def push_handles(parent: Parent, results: Results) -> None:
    """Make the results visible, the return value last."""
    push_pushed_keys(parent, results)
    length = sum(link.count for link in results.handle.values)
    expanding = expanding_dependants(parent)
    if not (length or parent.node.do_xcom_push):
        if expanding:
            raise XComForMappingNotPushed
        return
    parent.stop.check()
    try:
        finals.push(parent.ti, xcoms.RETURN_KEY, _shrunk(parent, results.handle), length if expanding else None)
    except Exception as error:
        if expanding and length > longest_expansion():
            raise AirflowFailException(
                f"{expanding} can't .expand() over the {length:,} results of {parent.name}, as [core] max_map_length "
                f"is {longest_expansion():,}. Use .iterate() there and clear {parent.name}: its finished items are kept"
            ) from error
        raise


def _shrunk(parent: Parent, handle: Handle) -> Any:
    handle = replace(handle, try_number=parent.ti.try_number, map_index=parent.ti.map_index)
    return XComWriter(parent.ti, parent.stop.check).shrunk(to_stored(handle), keep=HANDLE_FIELDS)


def expanding_dependants(parent: Parent) -> str:
    """Name the tasks and groups that expand over this task's result."""
    return ", ".join(dependant.node_id for dependant in parent.node.dag.get_task(parent.name).iter_mapped_dependants())


def longest_expansion() -> int:
    return int(conf.getint("core", "max_map_length", fallback=1024))
