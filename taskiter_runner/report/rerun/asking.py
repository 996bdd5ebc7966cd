"""
Storing a plan's requests, clearing, and storing the receipts that tie the requests to that clear.

REST has no way to change a value atomically. So each request has a key of its own, and whoever writes the list of keys
looks afterwards whether it is complete. A request is in time if its task has not started once it is on that list.
Without its receipt it counts for nothing, so this may be killed at any point.
"""

from __future__ import annotations

import asyncio
import re
import secrets
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

import httpx
import msgspec

from taskiter_runner.core import packing
from taskiter_runner.report.rerun.plan import NOT_STARTED, InstancePlan, Plan, Refused, clear, clear_body
from taskiter_runner.report.rest import ENDED, Instance, Rest, RestError, Task, Values, task_of
from taskiter_runner.storage import reruns

T = TypeVar("T")

LOOK_SECONDS = 0.3
ANSWER_SECONDS = 30.0
"""How long a clear that has had no answer is watched for, and a receipt is tried again."""
SCHEDULER_SECONDS = 5.0
"""How long to wait for the cleared task to be scheduled; four times that if nothing else could identify the clear."""

_REQUEST_KEY = re.compile(rf"{re.escape(reruns.PENDING_KEY)}\.[0-9a-f]+")
_FAULTS = RestError, httpx.HTTPError
_COPIES_AT_ONCE = 4
_LISTED_AT_ONCE = 10
"""A listing brings the values along."""


class Unconfirmed(RestError):
    """The task may have been cleared, and the rerun may not count."""

    def __init__(self, message: str) -> None:
        super().__init__(504, message)


async def carry_out(rest: Rest, task: Task, plan: Plan) -> list[str]:
    """
    Return what must be added to the plan's lines.

    Raises `Unconfirmed`; or with nothing cleared and the requests taken back, `RestError` or httpx's errors.
    """
    clearing = _Clearing(rest, task, plan)
    try:
        for asking in clearing.askings:
            await asking.store()
        await clearing.clear()
    except Unconfirmed:
        raise
    except BaseException:
        for asking in clearing.askings:
            with suppress(*_FAULTS):
                await asking.withdraw()
        raise
    return await clearing.confirm()


class _Clearing:
    """The one clear for all of a plan's task instances."""

    def __init__(self, rest: Rest, task: Task, plan: Plan) -> None:
        self.askings = [_Asking(rest, part) for part in plan.parts]
        self._rest = rest
        self._task = task
        self._plan = plan
        self._clears = 0
        self._queued_at: str | None = None
        self._notes: list[str] = []

    async def clear(self) -> None:
        try:
            await self._clear_what_is_due()
        except RestError as error:
            if isinstance(error, Refused | Unconfirmed):
                raise
            await self._clear_what_is_due()  # Of two clears at the same moment, one may fail.

    async def confirm(self) -> list[str]:
        with suppress(*_FAULTS):
            self._queued_at = await self._rest.queued_at(self._task)
        notes = await _all(self._confirm(asking) for asking in self.askings if asking.part.request)
        return [*self._notes, *filter(None, notes)]

    async def _clear_what_is_due(self) -> None:
        must = await _all(asking.must_clear() for asking in self.askings)
        if not (due := [asking for asking, is_due in zip(self.askings, must, strict=True) if is_due]):
            return await self._clear_downstream()
        body = await clear_body(self._rest, [each.part.instance for each in due], collector=self._plan.collector)
        if await self._send({**self._plan.clear, **body}, due):
            self._clears += 1
            return None
        try:
            if any(await _all(asking.has_company() for asking in due)):  # It may be their clear that was seen.
                await self._clear_downstream()
            else:
                self._clears += 1
        except _FAULTS as error:
            self._notes.append(f"Check that the downstream tasks were cleared too, as Airflow did not say: {error}")

    async def _send(self, body: dict[str, Any], due: list[_Asking]) -> bool:
        """Return once the instances are cleared, and say whether Airflow has answered. They may start meanwhile."""
        sending, deadline = asyncio.create_task(clear(self._rest, self._task, body)), monotonic() + ANSWER_SECONDS
        try:
            await asyncio.wait([sending], timeout=3 * LOOK_SECONDS)
            while True:
                error = sending.exception() if sending.done() else None
                if sending.done() and error is None:
                    for asking in due:
                        asking.take(sending.result())
                    return True
                if error and _was_turned_away(error):
                    raise error
                seen = None
                with suppress(*_FAULTS):
                    seen = await _all(asking.look_for_clear() for asking in due)
                if seen and all(seen):
                    await asyncio.wait([sending], timeout=reruns.RECEIPT_SECONDS / 3)  # It may only be slow.
                    if sending.done() and not sending.exception():
                        continue
                    return False
                if seen is not None and isinstance(error, RestError) and error.status == 500:
                    raise error  # Airflow has given up on it.
                if monotonic() > deadline:
                    raise Unconfirmed(self._unanswered(error, has_looked=seen is not None))
                await asyncio.sleep(LOOK_SECONDS)
        except asyncio.CancelledError:
            raise Unconfirmed(self._unanswered(None, has_looked=False)) from None
        finally:
            sending.cancel()

    def _unanswered(self, error: BaseException | None, *, has_looked: bool) -> str:
        known = "has not carried it out so far" if has_looked else "could not be asked whether it was carried out"
        return (
            f"Airflow did not answer the clear of {self._task}{f' ({error})' if error else ''}, and {known}. The rerun "
            "is off, and if that clear does happen, it is a plain one. Ask again once the task has ended."
        )

    async def _clear_downstream(self) -> None:
        """The rerun that cleared the task may have left them alone."""
        own = [task_of(asking.part.instance) for asking in self.askings]
        found = await clear(self._rest, self._task, {**self._plan.clear, "dry_run": True})
        if ended := [each for each in found if each["state"] not in NOT_STARTED and task_of(each) not in own]:
            await clear(self._rest, self._task, await clear_body(self._rest, ended))
            self._clears += 1

    async def _confirm(self, asking: _Asking) -> str | None:
        receipt, part = reruns.Receipt(clears_renew_id=self._plan.clears_renew_id, clears=self._clears), asking.part
        can_be_told = receipt.clears_renew_id or part.is_clear_number_known
        try:
            if cleared := asking.cleared:
                receipt.ti_id, receipt.max_tries = cleared["id"], cleared["max_tries"]
                patience = 0 if self._plan.is_paused else SCHEDULER_SECONDS * (1 if can_be_told else 4)
                with suppress(*_FAULTS):
                    receipt.was_scheduled = await asking.is_scheduled_within(patience) and (
                        receipt.clears_renew_id or self._queued_at == await self._rest.queued_at(self._task) is not None
                    )
        finally:  # After Ctrl-C too.
            await asking.store_receipt(receipt)
        if not asking.cleared or receipt.was_scheduled or receipt.clears_renew_id:
            return None
        doubt = "If anything else in the run is cleared before it starts," if can_be_told else "The run had others, so"
        return (
            f"{task_of(part.instance)} was not seen to be scheduled by this clear alone. {doubt} it runs the chosen "
            "items and all that a plain clear would."
        )


class _Asking:
    """The request to one task instance."""

    def __init__(self, rest: Rest, part: InstancePlan) -> None:
        self.part = part
        self.cleared: Instance | None = None
        """The instance as our clear left it."""
        self._rest = rest
        self._instance = part.instance
        self._state = rest.state(part.instance)
        self._key = reruns.request_key(secrets.token_hex(6))
        self._own_keys: list[str] = []
        self._copy_keys: list[str] = []
        self._unstarted_at = monotonic()
        """The next try had not started by then."""

    async def store(self) -> None:
        if (request := self.part.request) is None:
            return
        copied = request.copied if self._instance["state"] not in NOT_STARTED else []
        for start in range(0, len(copied), _COPIES_AT_ONCE):
            await _all(map(self._copy, copied[start : start + _COPIES_AT_ONCE]))
        await self._set(self._key, msgspec.json.decode(msgspec.json.encode(request)), self._own_keys)
        listed: list[str] = []
        last_try = self._instance["try_number"] if self._instance["state"] in ENDED else request.account.try_number
        while (keys := await _request_keys(self._state)) != listed:
            for name in reruns.pending_keys(last_try):
                await self._state.set(name, msgspec.to_builtins(reruns.Pending(reruns.VERSION, listed := keys)))

    async def must_clear(self) -> bool:
        """False if another rerun has cleared it, and this one is in time to join that."""
        now = await self._now()
        if now and (now["id"], now["state"]) == (self._instance["id"], self._instance["state"]):
            return now["state"] not in NOT_STARTED
        if now and now["state"] in NOT_STARTED and await self.has_company():
            return False
        raise Refused(f"{task_of(self._instance)} was cleared or has started meanwhile. Ask again once it has ended.")

    async def has_company(self) -> bool:
        return bool({*await _request_keys(self._state)} - {self._key})

    def take(self, cleared: list[Instance]) -> None:
        """:param cleared: Airflow's answer to the clear."""
        self.cleared = next((each for each in cleared if task_of(each) == task_of(self._instance)), None)

    async def look_for_clear(self) -> bool:
        if (now := await self._now()) and now["id"] != self._instance["id"]:
            self.cleared = self.cleared or now
        return self.cleared is not None

    async def is_scheduled_within(self, seconds: float) -> bool:
        deadline = monotonic() + seconds
        while (now := await self._now()) and self.cleared and now["id"] == self.cleared["id"]:
            if now["state"] is not None or monotonic() >= deadline:
                return now["state"] not in (None, *ENDED)
            await asyncio.sleep(LOOK_SECONDS)
        return False

    async def store_receipt(self, receipt: reruns.Receipt) -> None:
        """Raises `Unconfirmed` unless it is there before the next try can have stopped waiting for it."""
        deadline, trouble = monotonic() + ANSWER_SECONDS, "Airflow took too long"
        while monotonic() < deadline:
            try:
                await self._state.set(reruns.receipt_key(self._key), msgspec.to_builtins(receipt))
                stored_at = monotonic()
                if stored_at > self._unstarted_at + reruns.RECEIPT_SECONDS:
                    await self._now()
            except _FAULTS as error:
                trouble = str(error) or type(error).__name__
                await asyncio.sleep(LOOK_SECONDS)
            else:
                if stored_at <= self._unstarted_at + reruns.RECEIPT_SECONDS:
                    return
                break
        raise Unconfirmed(
            f"{task_of(self._instance)} is cleared, but may not have been told in time that this is for a rerun "
            f"({trouble}). It then runs as after a plain clear. Once it has ended, check that the chosen items ran."
        )

    async def withdraw(self) -> None:
        """The lists stay: a delete that landed late would hide the next request."""
        await _all(map(self._state.delete, self._own_keys))
        if self._copy_keys and not await _request_keys(self._state):  # The copies serve all.
            await _all(map(self._state.delete, self._copy_keys))

    async def _copy(self, key: str) -> None:
        # If it has gone, the task has been cleared: by a rerun, which has copied it, or else `must_clear` refuses.
        if (stored := await self._rest.xcoms(self._instance).get(key)) is not None:
            await self._set(reruns.copy_key(key), reruns.copy_of(stored), self._copy_keys)

    async def _set(self, key: str, value: dict[str, Any], written: list[str]) -> None:
        for each, piece in packing.keyed_pieces(key, value, most=reruns.MOST_BYTES):
            written.append(each)
            await self._state.set(each, piece)

    async def _now(self) -> Instance | None:
        asked_at = monotonic()
        now = await self._rest.instance(task_of(self._instance))
        if now and (now["state"] in NOT_STARTED or (now["state"] in ENDED and now["id"] == self._instance["id"])):
            self._unstarted_at = asked_at
        return now


def _was_turned_away(error: BaseException) -> bool:
    """Say whether a request surely had no effect. A server's or a gateway's error leaves that open."""
    if isinstance(error, RestError):
        return error.status < 500 and error.status != 408
    return isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) or not isinstance(error, httpx.HTTPError)


async def _all(work: Iterable[Awaitable[T]]) -> list[T]:
    """Unlike a plain ``gather``, it leaves nothing running when it raises."""
    tasks = [asyncio.ensure_future(each) for each in work]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]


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
