"""The records of a task's items, through REST. Values and inputs that a backend keeps elsewhere are out of reach."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

from taskiter_runner.core import packing
from taskiter_runner.core.extent import Selection
from taskiter_runner.report.rest import ENDED, Instance, Rest, RestError, Task
from taskiter_runner.storage import reruns
from taskiter_runner.storage.keys import RECORDS_KEY
from taskiter_runner.storage.results.entries import Entries
from taskiter_runner.storage.results.format import Account, Handle, read_account

T = TypeVar("T")

_ELSEWHERE = "the XCom backend keeps it where REST can't read"
_READERS = ThreadPoolExecutor(3, thread_name_prefix="taskiter-records")
"""They wait for requests, which in an API server may need the loop's own threads. They also bound the pages held."""


class KeptElsewhere(LookupError):
    """The database holds only a backend's reference."""


class StoredEntries:
    """Those of a handle whose segments one task instance has."""

    def __init__(self, rest: Rest, instance: Instance, handle: Handle) -> None:
        self.instance = instance
        self.handle = handle
        self._xcoms, self._state = rest.xcoms(instance), rest.state(instance)
        self._loop = asyncio.get_running_loop()

    async def read(self, reader: Callable[[Entries], T]) -> T:
        """Call it on a thread, as it blocks for each page. For a share, the other shares' indexes are unfinished."""
        return await on_a_reader(lambda: reader(Entries(self.handle, self._fetch)))

    def _fetch(self, _task_id: str, key: str) -> Any:
        return packing.whole(self._piece(key), self._piece)

    def _piece(self, key: str) -> Any:
        if not isinstance(piece := asyncio.run_coroutine_threadsafe(self._stored(key), self._loop).result(), dict):
            raise LookupError("it is missing") if piece is None else KeptElsewhere(_ELSEWHERE)
        return piece

    async def _stored(self, key: str) -> Any:
        """On Airflow 3.4, a clear puts the XComs out of sight at once."""
        if (stored := await self._xcoms.get(key)) is not None:
            return stored
        return (await self._state.whole(reruns.copy_key(key)) or {}).get("stored")


class InstanceRecords(StoredEntries):
    """
    The account of one task instance that runs items: an iterated task, or a share of one.

    :param request: The rerun in which the account was found, if the instance has been cleared for that.
    """

    def __init__(self, rest: Rest, instance: Instance, account: Account, request: reruns.Request | None = None) -> None:
        super().__init__(rest, instance, account.result)
        self.account = account
        self.request = request

    @cached_property
    def indexes(self) -> range | Selection:
        return self.account.indexes


async def on_a_reader(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_READERS, work)


async def instances_of(rest: Rest, task: Task) -> list[Instance]:
    """Return those that run the task's items."""
    if instances := await rest.shares(task) or list(filter(None, [await rest.instance(task)])):
        return instances
    raise RestError(404, f"There is no task instance {task}. If the task is mapped, give a map index.")


async def records_of(rest: Rest, instance: Instance, ti_id: str | None = None) -> InstanceRecords | None:
    """Return those of its present try, or of the one with that id. Raises `ResultUnavailable` if they are damaged."""
    if (first := await (xcoms := rest.xcoms(instance)).last(RECORDS_KEY)) is None:
        return None
    others = {key: await xcoms.get(key) for key in packing.further_keys(first)}
    account = read_account(first, lambda value: packing.whole(value, others.get))
    return InstanceRecords(rest, instance, account) if account.ti_id == (ti_id or instance["id"]) else None


async def records_in_a_request(rest: Rest, instance: Instance) -> InstanceRecords | None:
    """Return those of its last try, if it has been cleared for a rerun that has not begun."""
    for request, receipt in await requests_to(rest, instance):
        if instance["state"] in ENDED:
            stands = request.account.ti_id == instance["id"] or (receipt and _was_last_clear(receipt, instance))
        else:  # A receipt may be on its way.
            stands = not receipt or receipt.ti_id == instance["id"]
        if stands:
            return InstanceRecords(rest, instance, request.account, request)
    return None


def _was_last_clear(receipt: reruns.Receipt, instance: Instance) -> bool:
    """A plain clear before the instance was scheduled leaves ``max_tries``, and has overruled the request."""
    has_its_id = receipt.clears_renew_id and receipt.ti_id == instance["id"]
    return receipt.max_tries == instance["max_tries"] and (receipt.was_scheduled or has_its_id)


async def requests_to(rest: Rest, instance: Instance) -> list[tuple[reruns.Request, reruns.Receipt | None]]:
    """Return the requests for a rerun that no try has taken over, those for the latest try first."""
    state, found = rest.state(instance), []
    for key in (await state.get(reruns.PENDING_KEY) or {}).get("keys", ()):
        if stored := await state.whole(key):
            receipt = await state.get(reruns.receipt_key(key))
            found.append((reruns.read(stored, reruns.Request), receipt and reruns.read(receipt, reruns.Receipt)))
    return sorted(found, key=lambda pair: -pair[0].account.try_number)
