"""Which reports stand for a task: its own or its shares', of the present try or of an earlier one."""

from __future__ import annotations

import asyncio
import math
import zlib
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from taskiter_runner.report.format import Report, decode
from taskiter_runner.report.rest import ENDED, Instance, Rest, RestError, Task
from taskiter_runner.storage import past_tries


@dataclass
class InstanceTry:
    instance: Instance
    report: Report | None
    is_earlier: bool = False
    past: past_tries.PastTry | None = None
    """For an earlier try, if anything is kept of it."""
    noted: Instance | None = None
    """For an earlier try, what Airflow has noted of it."""
    stands_in: bool = False
    """Whether the report is that of the try before, as the retry of this share has none yet."""

    @property
    def then(self) -> Instance:
        return self.noted or self.instance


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
        """Those with a report over the latest input, as far as their indexes show, in index order."""
        pairs = sorted(
            ((each, each.report) for each in self.runners if each.report), key=lambda pair: -pair[1].started_at
        )
        same, taken = [], 0
        for each, report in pairs:
            own = int.from_bytes(zlib.decompress(report.own.bitmap), "little") if report.own else 0
            if report.total == pairs[0][1].total and not own & taken:
                same.append((each, report))
                taken |= own
        return sorted(same, key=lambda pair: (pair[1].start, pair[1].share or 0))

    def is_left_alone(self, share: InstanceTry) -> bool:
        """Say whether it had ended before another share was last scheduled again, for a retry or after a clear."""
        if share.then["state"] not in ENDED or not (ended := share.then.get("end_date")):
            return False
        again = (each.then.get("scheduled_when") for each in self.shares if each.then["try_number"] > 1)
        return any(_moment(ended) < _moment(each) for each in again if each)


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
    earlier = [each for each, present in zip(found.runners, presents, strict=True) if number and number < present]
    await asyncio.gather(*map(partial(_go_back, rest, number or 0), earlier))
    if not earlier:
        await asyncio.gather(*(_stand_in(rest, each) for each in found.shares if not each.report))
    return found


async def collector_after(rest: Rest, found: TaskTry, number: int) -> Instance | None:
    """For an earlier try of a spread task: return the try in which the collector has judged those shares, if it has."""
    ends = [each.then.get("end_date") for each in found.shares]
    if found.own is None or not all(ends):
        return None
    own, *of_shares = await asyncio.gather(*(rest.tries(each.instance) for each in (found.own, *found.shares)))
    following = [start for tries in of_shares if (start := tries.get(number + 1, {}).get("start_date"))]
    since, until = max(map(_moment, filter(None, ends))), min(map(_moment, following), default=math.inf)
    ended = [each for _, each in sorted(own.items()) if each["state"] in ENDED and each["start_date"]]
    return next((each for each in ended[::-1] if since <= _moment(each["start_date"]) < until), None)


async def _go_back(rest: Rest, number: int, one: InstanceTry) -> None:
    one.past, tries = await asyncio.gather(rest.past_try(one.instance, number), rest.tries(one.instance))
    one.is_earlier, one.noted, one.report = True, tries.get(number), decode(one.past.report) if one.past else None


async def _stand_in(rest: Rest, share: InstanceTry) -> None:
    """A retry keeps what has finished, so that still counts. A clear, which moves ``max_tries``, may not."""
    instance = share.instance
    if instance["state"] in ENDED or instance["try_number"] < 2:
        return
    for number, noted in sorted((await rest.tries(instance)).items(), reverse=True)[: past_tries.TRIES]:
        if noted["max_tries"] != instance["max_tries"]:
            return
        if past := await rest.past_try(instance, number):
            share.report, share.past, share.stands_in = decode(past.report), past, True
            return


def _moment(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


async def _present_number(rest: Rest, one: InstanceTry) -> int:
    """On Airflow 3.3 a cleared instance keeps the number of its last try until the next is scheduled."""
    if one.report:
        return one.report.try_number
    number: int = one.instance["try_number"]
    may_be_cleared = number and one.instance["state"] not in ("scheduled", "queued", "running")
    past = await rest.past_try(one.instance, number) if may_be_cleared else None
    return number + bool(past and decode(past.report).ti_id != one.instance["id"])
