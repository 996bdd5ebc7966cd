"""Starting the Dag run that an item asks for."""

from __future__ import annotations

import asyncio
import json
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

from airflow.sdk.execution_time import comms, task_runner

MOST_AT_ONCE = 4
"""Making a run is heavy work for the API server. With dozens at once, each outlasts the requests' time limit."""

_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()
_asking: Counter[tuple[str, str]] = Counter()
"""By Dag and run id, how many items of this process are about to start that run. For the loop."""


async def start_run(request: Any) -> bool:
    """Start the run that a `DagRunTriggerException` asks for. False if it was there already."""
    async with _turns.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(MOST_AT_ONCE)):
        return await _start_run(request)


async def _start_run(request: Any) -> bool:
    """
    The supervisor repeats a request whose answer is late or lost, and then hears that the run exists. So a run that was
    absent just before, that no sibling was starting and that is the one asked for, counts as this item's.
    """
    run = dag_id, run_id = request.trigger_dag_id, request.dag_run_id
    fields = {name: getattr(request, name) for name in ("logical_date", "run_after", "conf", "reset_dag_run", "note")}
    is_first = run not in _asking
    _asking[run] += 1
    try:
        may_be_ours = is_first and not await _exists(dag_id, run_id)
        reply = await _send(comms.TriggerDagRun(dag_id=dag_id, run_id=run_id, **fields))
        if not isinstance(reply, comms.ErrorResponse):
            return True
        if not (may_be_ours and await _exists(dag_id, run_id)):  # Or it is the logical date that is taken.
            return False
        found = await _send(comms.GetDagRun(dag_id=dag_id, run_id=run_id))
        return bool((found.conf or {}) == json.loads(json.dumps(request.conf or {})))
    finally:
        _asking[run] -= 1
        if not _asking[run]:
            del _asking[run]


async def state_of_run(dag_id: str, run_id: str) -> str:
    return (await _send(comms.GetDagRunState(dag_id=dag_id, run_id=run_id))).state  # type: ignore[no-any-return]


async def _exists(dag_id: str, run_id: str) -> bool:
    return bool((await _send(comms.GetDRCount(dag_id=dag_id, run_ids=[run_id]))).count)


async def _send(message: Any) -> Any:
    return await task_runner.SUPERVISOR_COMMS.asend(message)
