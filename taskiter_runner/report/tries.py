"""Which reports stand for a task: its own or its shares', of the present try or of an earlier one."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from taskiter_runner.report.format import Report, decode
from taskiter_runner.report.rest import Instance, Rest, RestError, Task
from taskiter_runner.storage import past_tries


@dataclass
class InstanceTry:
    instance: Instance
    report: Report | None
    is_earlier: bool = False
    past: past_tries.PastTry | None = None
    """For an earlier try, if anything is kept of it."""


@dataclass
class TaskTry:
    own: InstanceTry | None
    """For a spread task, the collector's, which has no report. None if the shares were asked for by their own id."""
    shares: list[InstanceTry]
    earlier_tries: list[int]
    """The numbers of those of which something may be kept."""

    @property
    def runners(self) -> list[InstanceTry]:
        """Those that run the items."""
        return self.shares or list(filter(None, [self.own]))

    @property
    def is_earlier(self) -> bool:
        return any(each.is_earlier for each in self.runners)

    @property
    def reported(self) -> list[tuple[InstanceTry, Report]]:
        """Those with a report over an input as long as the latest, in index order."""
        pairs = [(each, each.report) for each in self.runners if each.report]
        newest = max((report for _, report in pairs), key=lambda report: report.started_at, default=None)
        same = [(each, report) for each, report in pairs if newest and report.total == newest.total]
        return sorted(same, key=lambda pair: pair[1].start)


async def find_try(rest: Rest, task: Task, number: int | None = None) -> TaskTry:
    """:param number: None for the present try. A share that had fewer tries takes part with its last."""
    instance = await rest.instance(task)
    own = InstanceTry(instance, await rest.report(instance)) if instance else None
    instances = [] if own and own.report else await rest.shares(task)
    if not (own or instances):
        raise RestError(404, f"There is no task instance {task}. If the task is mapped, give a map index.")
    found = TaskTry(own, list(map(InstanceTry, instances, await asyncio.gather(*map(rest.report, instances)))), [])
    presents = await asyncio.gather(*(_present_number(rest, each) for each in found.runners))
    found.earlier_tries = list(range(max(1, (latest := max(presents)) - past_tries.TRIES), latest))
    if number is not None and not 1 <= number <= latest:
        raise RestError(404, f"{task} has had no try {number}.")
    for each, present in zip(found.runners, presents, strict=True):
        if number is not None and number < present:
            each.is_earlier, each.past = True, await rest.past_try(each.instance, number)
            each.report = decode(each.past.report) if each.past else None
    return found


async def _present_number(rest: Rest, one: InstanceTry) -> int:
    """On Airflow 3.3 a cleared instance keeps the number of its last try until the next is scheduled."""
    if one.report:
        return one.report.try_number
    number: int = one.instance["try_number"]
    may_be_cleared = number and one.instance["state"] not in ("scheduled", "queued", "running")
    past = await rest.past_try(one.instance, number) if may_be_cleared else None
    return number + bool(past and decode(past.report).ti_id != one.instance["id"])
