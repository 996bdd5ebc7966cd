"""The Dag of a trial, and the items in it. Each result names the execution that made it."""

from __future__ import annotations

import asyncio
import os
import secrets
import signal
import subprocess
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import closing
from datetime import timedelta
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
import wrapt
from airflow.sdk import DAG, BaseOperator, Variable, task
from airflow.sdk.exceptions import AirflowFailException

from taskiter_conformance.chaos.journal import note
from taskiter_conformance.chaos.order import Found, Order, expected_value
from taskiter_conformance.chaos.plan import MAPPED_CHUNK, MAPPED_ITEMS, SHARES, Plan
from taskiter_conformance.protocol.probe import FOLDER_VARIABLE, leave_mark
from taskiter_runner import ItemPolicy, resource, source


def _folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])


@cache
def _order() -> Order:
    return msgspec.json.decode((_folder() / "order").read_bytes(), type=Order)


class Call:
    """One attempt at one item, or at a batch. Each item in it is an execution, named after its try."""

    def __init__(self, item: list[Any], shared: Any, client: Any) -> None:
        self._order = order = _order()
        self._client = client
        self.items = item if order.plan.batch_size else [item]
        self._names = [f"{order.try_number}-{secrets.token_hex(6)}" for _ in self.items]
        self._values = [expected_value(order.plan, each, list(shared)) for each in self.items]
        for (number, _), name in zip(self.items, self._names, strict=True):
            note(_folder(), "start", number, name)

    def pauses(self) -> Iterator[float]:
        order = self._order
        if _holds(self.items) and order.held is not None:
            note(_folder(), "held", order.held)
            while not (_folder() / "released").exists():
                yield 0.02
        if order.is_struck:
            yield order.plan.call_seconds * (0.5 + self.items[0][0] % 3 / 2)

    def result(self, *, cut_short: bool = False) -> Any:
        if self._client and not self._client.is_open:
            note(_folder(), "used late")
        executions = zip(self.items, self._values, self._names, strict=True)
        results = [
            ["cut short", name] if cut_short else self._end(n, value, name) for (n, _), value, name in executions
        ]
        if self._order.plan.batch_size:
            return results
        if isinstance(results[0], Exception):
            raise results[0]
        return results[0]

    def _end(self, number: int, value: Any, name: str) -> list[Any] | Exception:
        order, flaked = self._order, _folder() / f"flaked-{number}"
        if number in (*order.broken, *order.plan.lost) or (number in order.plan.flaky and not flaked.exists()):
            flaked.touch()
            note(_folder(), "fail", number, name)
            is_final = number in order.broken and not order.is_struck
            return (AirflowFailException if is_final else ConnectionError)("as planned")
        note(_folder(), "finish", number, name)
        return [value, name]


def _holds(items: list[Any]) -> bool:
    return any(number == _order().held for number, _ in items)


def in_thread(item: list[Any], shared: Any, client: Any) -> Any:
    call = Call(item, shared, client)
    for seconds in call.pauses():
        time.sleep(seconds)
    return call.result()


async def on_loop(item: list[Any], shared: Any, client: Any) -> Any:
    call = Call(item, await asyncio.to_thread(lambda: list(shared)), client)
    for seconds in call.pauses():
        await asyncio.sleep(seconds)
    return call.result()


class Killable(BaseOperator):
    """Once killed it returns at once, with a value that must never be kept. The held item has a child process."""

    template_fields = ("item", "shared")

    def __init__(self, *, item: list[Any], shared: Any, client: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.item, self.shared, self.client = item, shared, client
        self._killed = threading.Event()
        self._name = secrets.token_hex(6)

    @property
    def _items(self) -> list[Any]:
        return self.item if _order().plan.batch_size else [self.item]

    def execute(self, context: Any) -> Any:
        child = None
        if _holds(self._items):
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            note(_folder(), "child", detail=str(child.pid))
        call = Call(self.item, self.shared, self.client)
        if any(self._killed.wait(seconds) for seconds in call.pauses()):
            return call.result(cut_short=True)
        if child:
            child.kill()
            child.wait()
        return call.result()

    def on_kill(self) -> None:
        for number, _ in self._items:
            note(_folder(), "on_kill", number, f"{self._name} {number}")
        self._killed.set()
        if _order().plan.on_kill == "calls":
            Variable.get("absent", None)
        elif _order().plan.on_kill == "hangs":
            threading.Event().wait()


class Opened:
    """A resource or a source, as the journal sees it."""

    def __init__(self, kind: str) -> None:
        self.is_open, self._name = True, f"{kind} {secrets.token_hex(4)}"
        note(_folder(), "opened", detail=self._name)

    def close(self) -> None:
        self.is_open = False
        note(_folder(), "closed", detail=self._name)


@resource
def of_task() -> Iterator[Opened]:
    yield (opened := Opened("task's resource"))
    opened.close()


@resource(per="thread")
def of_thread(_: Opened) -> Iterator[Opened]:
    yield (opened := Opened("thread's resource"))
    opened.close()


@resource
async def of_loop(_: Opened) -> AsyncIterator[Opened]:
    yield (opened := Opened("async resource"))
    await asyncio.sleep(0)
    opened.close()


@source
def listed(items: Any) -> Iterator[Any]:
    with closing(Opened("source")):
        yield from items


@source
async def awaited(items: Any) -> AsyncIterator[Any]:
    with closing(Opened("async source")):
        if isinstance(items, list):
            for item in items:
                yield item
        else:
            async for item in items:
                yield item


def read(results: Any) -> None:
    values = {index: (repr(value), name) for index, (value, name) in results.items()}
    found = [
        Found(each.key, each.state, each.try_number, each.input, each.error, *values.get(each.index, (None, None)))
        for each in results.records()
    ]
    leave_mark(_folder(), "results", msgspec.json.encode(found).decode())


def dags() -> list[DAG]:
    """To the Dag processor, every shape; to a task, the one in its plan."""
    if FOLDER_VARIABLE not in os.environ:
        plain, shapes = msgspec.structs.replace(Plan.of(0), source=None), product((False, True), repeat=2)
        return [_dag(msgspec.structs.replace(plain, spread=spread, mapped=mapped)) for spread, mapped in shapes]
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
            retries=1,
            retry_delay=0.01,
            run_in="process" if plan.kind == "process" else "thread",
            tolerated_failures=len(plan.lost),
            key="{item[0]}" if plan.keyed else None,
            batch_size=plan.batch_size,
        ),
    }
    with DAG(plan.dag_id) as dag:
        # These two never run: the trial writes their results.
        listing = task(task_id="items")(lambda part=None: None)
        items = listing.expand(part=list(range(MAPPED_ITEMS))) if plan.mapped else listing()
        shared = task(task_id="shared")(lambda part: None).expand(part=list(range(plan.shared_values)))
        client = (of_loop if plan.kind == "async" else of_thread)(of_task()) if plan.resources else None
        work: Any
        if plan.kind == "operator":
            work = Killable.partial(shared=shared, client=client, **options)
        else:
            work = task(**options)(on_loop if plan.kind == "async" else in_thread).partial(shared=shared, client=client)
        given = {None: items, "sync": listed(items), "async": awaited(items)}[plan.source]
        work = (work.spread(across=SHARES) if plan.spread else work).iterate(item=given)
        task(task_id="prepare")(lambda: None)() >> items
        task(read)(getattr(work, "output", work))
    return dag
