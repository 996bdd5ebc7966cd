"""The Dag of a trial, and the items in it. Each result names the execution that made it."""

from __future__ import annotations

import asyncio
import json
import os
import secrets
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
import wrapt
from airflow.sdk import DAG, BaseOperator, Variable, task

from taskiter_conformance.chaos.journal import note
from taskiter_conformance.chaos.order import Order, expected_value
from taskiter_conformance.chaos.plan import MAPPED_CHUNK, MAPPED_ITEMS, SHARES, Plan
from taskiter_conformance.protocol.probe import FOLDER_VARIABLE, leave_mark
from taskiter_runner import ItemPolicy


def _folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])


@cache
def _order() -> Order:
    return msgspec.json.decode((_folder() / "order").read_bytes(), type=Order)


class Execution:
    """One attempt at one item."""

    def __init__(self, item: list[Any], shared: Any) -> None:
        self.index, self.name = item[0], secrets.token_hex(6)
        self._value = expected_value(_order().plan, item, list(shared))
        note(_folder(), "start", self.index, self.name)

    def pauses(self) -> Iterator[float]:
        order = _order()
        if self.index == order.held:
            note(_folder(), "held", self.index, self.name)
            while not (_folder() / "released").exists():
                yield 0.02
        if order.is_struck:
            yield order.plan.item_seconds * (0.5 + self.index % 3 / 2)

    def result(self) -> list[Any]:
        order, flaked = _order(), _folder() / f"flaked-{self.index}"
        if self.index in order.broken or (self.index in order.plan.flaky and not flaked.exists()):
            flaked.touch()
            note(_folder(), "fail", self.index, self.name)
            raise ConnectionError("as planned")
        note(_folder(), "finish", self.index, self.name)
        return [self._value, self.name]


def in_thread(item: list[Any], shared: Any) -> list[Any]:
    execution = Execution(item, shared)
    for seconds in execution.pauses():
        time.sleep(seconds)
    return execution.result()


async def on_loop(item: list[Any], shared: Any) -> list[Any]:
    execution = Execution(item, await asyncio.to_thread(lambda: list(shared)))
    for seconds in execution.pauses():
        await asyncio.sleep(seconds)
    return execution.result()


class Killable(BaseOperator):
    """Once killed it returns at once, with a value that must never be kept. The held item has a child process."""

    template_fields = ("item", "shared")

    def __init__(self, *, item: list[Any], shared: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.item, self.shared = item, shared
        self._killed = threading.Event()
        self._execution = secrets.token_hex(6)

    def execute(self, context: Any) -> list[Any]:
        child = None
        if self.item[0] == _order().held:
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            note(_folder(), "child", detail=str(child.pid))
        execution = Execution(self.item, self.shared)
        if any(self._killed.wait(seconds) for seconds in execution.pauses()):
            return ["cut short", execution.name]
        if child:
            child.kill()
            child.wait()
        return execution.result()

    def on_kill(self) -> None:
        note(_folder(), "on_kill", self.item[0], self._execution)
        self._killed.set()
        if _order().plan.on_kill == "calls":
            Variable.get("absent", None)
        elif _order().plan.on_kill == "hangs":
            threading.Event().wait()


def read(results: Any) -> None:
    leave_mark(_folder(), "results", json.dumps([[repr(value), name] for value, name in results]))


def dags() -> list[DAG]:
    """To the Dag processor, every shape; to a task, the one in its plan."""
    if FOLDER_VARIABLE not in os.environ:
        shapes = product((False, True), repeat=2)
        return [_dag(msgspec.structs.replace(Plan.of(0), spread=spread, mapped=mapped)) for spread, mapped in shapes]
    if _order().plan.mapped:
        os.environ["AIRFLOW__CORE__XCOM_SEQUENCE_CHUNK_SIZE"] = str(MAPPED_CHUNK)
    note(_folder(), "task")
    wrapt.wrap_function_wrapper(signal, "signal", _noting_sigterm)
    return [_dag(_order().plan)]


def _noting_sigterm(install: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    def handle(*arguments: Any) -> None:
        note(_folder(), "sigterm")
        args[1](*arguments)
        note(_folder(), "handled")

    is_handler = args[0] == signal.SIGTERM and callable(args[1])
    return install(args[0], handle) if is_handler else install(*args, **kwargs)


def _dag(plan: Plan) -> DAG:
    options: dict[str, Any] = {
        "task_id": "work",
        "task_concurrency": plan.width,
        "retries": 5,
        "execution_timeout": timedelta(hours=1),
        "item_policy": ItemPolicy(
            retries=1, retry_delay=0.01, run_in="process" if plan.kind == "process" else "thread"
        ),
    }
    with DAG(plan.dag_id) as dag:
        # These two never run: the trial writes their results.
        listing = task(task_id="items")(lambda part=None: None)
        items = listing.expand(part=list(range(MAPPED_ITEMS))) if plan.mapped else listing()
        shared = task(task_id="shared")(lambda part: None).expand(part=list(range(plan.shared_values)))
        work: Any
        if plan.kind == "operator":
            work = Killable.partial(shared=shared, **options)
        else:
            work = task(**options)(on_loop if plan.kind == "async" else in_thread).partial(shared=shared)
        work = (work.spread(across=SHARES) if plan.spread else work).iterate(item=items)
        task(read)(getattr(work, "output", work))
    return dag
