"""What has become of a rerun, for someone who has asked for it and has had no answer. Nothing is changed here."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Literal, NamedTuple

from taskiter_runner.report.accounts import instances_of, records_of, requests_to
from taskiter_runner.report.rest import ENDED, Instance, Rest, Task

Fate = Literal["unknown", "untouched", "cleared", "begun"]
"""It can't be told yet; nothing was cleared; the clear counts as a plain one; or the rerun has begun."""

_MOST_TELLING: tuple[Fate, ...] = ("unknown", "cleared", "begun", "untouched")


class Before(NamedTuple):
    """A task instance as the plan found it."""

    map_index: int
    id: str
    try_number: int


async def fate_of(rest: Rest, task: Task, planned: Sequence[Before]) -> Fate:
    now = {instance["map_index"]: instance for instance in await instances_of(rest, task)}
    fates = await asyncio.gather(*(_fate(rest, now[each.map_index], each) for each in planned if each.map_index in now))
    return next((fate for fate in _MOST_TELLING if fate in fates), "untouched")


async def _fate(rest: Rest, instance: Instance, before: Before) -> Fate:
    receipts = [receipt for _, receipt in await requests_to(rest, instance)]
    if instance["id"] == before.id and instance["state"] in ENDED:
        return "unknown" if None in receipts else "untouched"
    if records := await records_of(rest, instance):
        return "begun" if records.account.since <= before.try_number else "cleared"
    if any(receipt and receipt.ti_id == instance["id"] for receipt in receipts):
        return "begun"
    return "cleared" if instance["state"] in ENDED else "unknown"
