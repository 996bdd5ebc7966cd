"""A task's records from outside: reading those of a try, and asking for a rerun as ``taskiter rerun`` does."""

from __future__ import annotations

import asyncio
from typing import Any

import httpx

from taskiter_conformance.chaos.one_try import Broken
from taskiter_conformance.chaos.plan import Plan
from taskiter_conformance.chaos.verdict import TryRecords
from taskiter_conformance.stack import Run
from taskiter_runner.core import packing
from taskiter_runner.report.rerun.asking import carry_out
from taskiter_runner.report.rerun.plan import Choice, make_plan
from taskiter_runner.report.rest import Rest, RestError, Task
from taskiter_runner.storage.keys import RECORDS_KEY, final_key
from taskiter_runner.storage.results.entries import Entries
from taskiter_runner.storage.results.format import ResultUnavailable, read_account


def of_try(run: Run, task: str, try_number: int) -> TryRecords | None:
    def stored(key: str) -> Any:
        return run.xcom(task, key)

    keys = run.xcom_keys(task)
    if not (found := [key for key in (final_key(RECORDS_KEY, try_number), RECORDS_KEY) if key in keys]):
        return None
    try:
        account = read_account(stored(found[0]), lambda value: packing.whole(value, stored))
        if account.try_number != try_number:
            return None
        entries = Entries(account.result, lambda _, key: packing.whole(stored(key), stored))
        succeeded = {(int(entry.key), entry.try_number or 0) for entry in entries.all("success")}
    except ResultUnavailable as error:
        raise Broken(f"the try's records can't be read: {error}") from None
    return TryRecords(account.state != "running", succeeded)


def ask_for_rerun(run: Run, plan: Plan) -> None:
    """It is for the plan's chosen items, and those that failed."""
    if plan.keyed:
        choice = Choice(failed=True, keys=frozenset(map(str, plan.chosen)), step=plan.rerun_step)
    else:
        choice = Choice(failed=True, indexes=tuple(range(n, n + 1) for n in plan.chosen), step=plan.rerun_step)

    async def ask() -> None:
        http, task = run.stack.http, Task(run.dag_id, run.run_id, "work")
        async with httpx.AsyncClient(
            base_url=run.stack.url, headers=http.headers, trust_env=False, timeout=60
        ) as client:
            rest = Rest(client)
            await carry_out(rest, task, await make_plan(rest, task, choice, downstream=False))

    try:
        asyncio.run(ask())
    except RestError as error:
        raise Broken(f"a rerun was refused: {error}") from None
