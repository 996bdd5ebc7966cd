"""
Storing a plan's requests, and clearing.

REST has no way to change a value atomically. So each request has a key of its own, and whoever writes the list of keys
looks afterwards whether it is complete. A request is in time if its task has not started once it is on that list.
"""

from __future__ import annotations

import asyncio
import re
import secrets
from contextlib import suppress
from typing import Any

import httpx
import msgspec

from taskiter_runner.core import packing
from taskiter_runner.report.rerun.plan import NOT_STARTED, InstancePlan, Plan, Refused, clear, clear_body
from taskiter_runner.report.rest import Instance, Rest, RestError, Task, Values, task_of
from taskiter_runner.storage import reruns

_REQUEST_KEY = re.compile(rf"{re.escape(reruns.PENDING_KEY)}\.[0-9a-f]+")
_COPIES_AT_ONCE = 4
_LISTED_AT_ONCE = 10
"""A listing brings the values along."""


async def carry_out(rest: Rest, task: Task, plan: Plan) -> None:
    """Raises `RestError` or httpx's errors, having taken the requests back as far as it could."""
    askings = [_Asking(rest, part) for part in plan.parts]
    try:
        for asking in askings:
            await asking.store()
        try:
            await _clear_what_is_due(rest, task, plan, askings)
        except RestError as error:
            if isinstance(error, Refused):
                raise
            await _clear_what_is_due(rest, task, plan, askings)  # Of two clears at the same moment, one may fail.
    except BaseException:
        for asking in askings:
            with suppress(RestError, httpx.HTTPError):
                await asking.withdraw()
        raise


async def _clear_what_is_due(rest: Rest, task: Task, plan: Plan, askings: list[_Asking]) -> None:
    if any(await asyncio.gather(*(asking.must_clear() for asking in askings))):
        await clear(rest, task, plan.clear)
        return
    # The rerun that cleared the task may have left its downstream tasks alone.
    downstream = await clear(rest, task, {**plan.clear, "dry_run": True})
    if ended := [instance for instance in downstream if instance["state"] not in NOT_STARTED]:
        await clear(rest, task, await clear_body(rest, ended))


class _Asking:
    """The request to one task instance."""

    def __init__(self, rest: Rest, part: InstancePlan) -> None:
        self._rest = rest
        self._instance = part.instance
        self._request = part.request
        self._state = rest.state(part.instance)
        self._key = reruns.request_key(secrets.token_hex(6))
        self._own_keys: list[str] = []
        self._copy_keys: list[str] = []

    async def store(self) -> None:
        if self._request is None:
            return
        copied = self._request.copied if self._instance["state"] not in NOT_STARTED else []
        for start in range(0, len(copied), _COPIES_AT_ONCE):
            await asyncio.gather(*map(self._copy, copied[start : start + _COPIES_AT_ONCE]))
        await self._set(self._key, msgspec.json.decode(msgspec.json.encode(self._request)), self._own_keys)
        await self._list_requests()

    async def must_clear(self) -> bool:
        """False if another rerun has cleared it, and this one is in time to join that."""
        now = await self._now()
        if now and (now["id"], now["state"]) == (self._instance["id"], self._instance["state"]):
            return now["state"] not in NOT_STARTED
        if now and now["state"] in NOT_STARTED and await _request_keys(self._state) != [self._key]:
            return False
        raise Refused(f"{task_of(self._instance)} was cleared or has started meanwhile. Ask again once it has ended.")

    async def withdraw(self) -> None:
        await asyncio.gather(*map(self._state.delete, self._own_keys))
        if self._own_keys + self._copy_keys and not await _request_keys(self._state):  # The copies serve all.
            await asyncio.gather(*map(self._state.delete, [reruns.PENDING_KEY, *self._copy_keys]))

    async def _copy(self, key: str) -> None:
        # If it has gone, the task has been cleared: by a rerun, which has copied it, or else `must_clear` refuses.
        if (stored := await self._rest.xcoms(self._instance).get(key)) is not None:
            await self._set(reruns.copy_key(key), reruns.copy_of(stored), self._copy_keys)

    async def _set(self, key: str, value: dict[str, Any], written: list[str]) -> None:
        for each, piece in packing.keyed_pieces(key, value, most=reruns.MOST_BYTES):
            written.append(each)
            await self._state.set(each, piece)

    async def _list_requests(self) -> None:
        listed: list[str] = []
        while (keys := await _request_keys(self._state)) != listed:
            await self._state.set(
                reruns.PENDING_KEY, msgspec.to_builtins(reruns.Pending(reruns.VERSION, listed := keys))
            )

    async def _now(self) -> Instance | None:
        return await self._rest.instance(task_of(self._instance))


async def _request_keys(state: Values) -> list[str]:
    """They are near the end of the listing. Keys that are added before them meanwhile move them, so it looks twice."""
    while True:
        keys: list[str] = []
        total = offset = (await state.listing(0, 1))[1]
        is_steady = True
        while offset and not any(key < reruns.PENDING_KEY for key in keys):
            offset = max(0, offset - _LISTED_AT_ONCE)
            some, count = await state.listing(offset, _LISTED_AT_ONCE)
            keys, is_steady = some + keys, is_steady and count == total
        if is_steady:
            return sorted(set(filter(_REQUEST_KEY.fullmatch, keys)))
