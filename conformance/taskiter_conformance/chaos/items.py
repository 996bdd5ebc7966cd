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
from airflow.sdk import DAG, BaseOperator, Variable, task, task_group
from airflow.sdk.exceptions import AirflowFailException

from taskiter_conformance.chaos.journal import executions_in, note
from taskiter_conformance.chaos.order import Found, Order, expected_value
from taskiter_conformance.chaos.plan import KEY, MAPPED_CHUNK, MAPPED_ITEMS, SHARES, WORK, Group, Plan
from taskiter_conformance.protocol.probe import FOLDER_VARIABLE, leave_mark
from taskiter_runner import ItemPolicy, resource, source


def _folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])


@cache
def _order() -> Order:
    return msgspec.json.decode((_folder() / "order").read_bytes(), type=Order)


def _start(step: str, item: list[Any], taken: Any) -> str:
    """Return the name of a new execution. ``taken`` is what earlier steps have given it."""
    name = f"{_order().try_number}-{secrets.token_hex(6)}-{step}"
    note(_folder(), "start", item[0], name, step)
    if _order().plan.group:
        note(_folder(), "took", item[0], " ".join(dict.fromkeys(executions_in(repr(taken)))), step)
    return name


class Call:
    """One attempt at one item, or at a batch. Each item in it is an execution."""

    def __init__(self, item: list[Any], shared: Any, client: Any, taken: Any) -> None:
        self._order = order = _order()
        self._client = client
        self.items = item if order.plan.batch_size else [item]
        self._values = [expected_value(order.plan, each, list(shared)) for each in self.items]
        of_each = taken if order.plan.batch_size and order.plan.group else [taken] * len(self.items)
        self._names = [_start(WORK, *each) for each in zip(self.items, of_each, strict=True)]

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


def in_thread(item: list[Any], shared: Any, client: Any, taken: Any = None) -> Any:
    call = Call(item, shared, client, taken)
    for seconds in call.pauses():
        time.sleep(seconds)
    return call.result()


async def on_loop(item: list[Any], shared: Any, client: Any, taken: Any = None) -> Any:
    call = Call(item, await asyncio.to_thread(lambda: list(shared)), client, taken)
    for seconds in call.pauses():
        await asyncio.sleep(seconds)
    return call.result()


class Killable(BaseOperator):
    """Once killed it returns at once, with a value that must never be kept. The held item has a child process."""

    template_fields = ("item", "shared", "taken")

    def __init__(self, *, item: list[Any], shared: Any, client: Any, taken: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.item, self.shared, self.client, self.taken = item, shared, client, taken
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
        call = Call(self.item, self.shared, self.client, self.taken)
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


class Unstorable:
    def __init__(self, execution: str) -> None:
        self._execution = execution

    def __repr__(self) -> str:
        return self._execution


def _run_step(step: str, items: list[Any], taken: list[Any], pace: float = 0) -> list[str]:
    """Return an execution for each item. ``pace`` is its time, as a share of what ``work`` takes."""
    names = [_start(step, *each) for each in zip(items, taken, strict=True)]
    time.sleep(_order().is_struck * _order().plan.call_seconds * pace * (items[0][0] % 4) / 3)
    for (number, _), name in zip(items, names, strict=True):
        note(_folder(), "finish", number, name, step)
    return names


def first(item: list[Any]) -> Any:
    return list(enumerate(_run_step("first", [item], [None]) * 2))


def carry(item: list[Any], taken: Any) -> Any:
    return Unstorable(*_run_step("carry", [item], [taken]))


def side(item: list[Any], taken: Any, kind: str) -> Any:
    if kind == "batched":
        return _run_step("side", item, taken, 1)
    if kind == "nested":
        return _run_step(f"side{taken[0]}", [item], [taken], 1 - taken[0])[0]
    return _run_step("side", [item], [taken], 1)[0]


def last(item: list[Any], taken: Any) -> Any:
    return [taken[0][0], *_run_step("last", [item], [taken], 0.5)]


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


def _steps(item: Any, group: Group, kind: str, options: dict[str, Any], shared: Any, client: Any) -> Any:
    begun = task(retries=0)(first)(item)
    sides: list[Any] = []
    if group.side:
        step: Any = task(retries=0, item_policy=ItemPolicy(batch_size=3 if group.side == "batched" else None))(side)
        is_nested = group.side == "nested"
        sides = [
            step.partial(item=item, kind="nested").iterate(taken=begun) if is_nested else step(item, begun, group.side)
        ]
    carried = task(retries=0, do_xcom_push=False)(carry)(item, [begun, *([] if group.has_last else sides)])
    arguments: dict[str, Any] = {"item": item, "shared": shared, "client": client, "taken": carried}
    if kind == "operator":
        done = Killable(**arguments, **options).output
    else:
        done = task(**options)(on_loop if kind == "async" else in_thread)(**arguments)
    return task(retries=0)(last)(item, [done, *sides]) if group.has_last else done


def _dag(plan: Plan) -> DAG:
    of_items: dict[str, Any] = {"tolerated_failures": len(plan.lost), "key": KEY if plan.keyed else None}
    options: dict[str, Any] = {
        "task_id": WORK,
        "task_concurrency": plan.width,
        "retries": 0 if plan.group else 5,
        "execution_timeout": timedelta(hours=1),
        "item_policy": ItemPolicy(
            retries=1,
            retry_delay=0.01,
            run_in="process" if plan.kind == "process" else "thread",
            batch_size=plan.batch_size,
            **({} if plan.group else of_items),
        ),
    }
    with DAG(plan.dag_id) as dag:
        # These two never run: the trial writes their results.
        listing = task(task_id="items")(lambda part=None: None)
        items = listing.expand(part=list(range(MAPPED_ITEMS))) if plan.mapped else listing()
        shared = task(task_id="shared")(lambda part: None).expand(part=list(range(plan.shared_values)))
        client = (of_loop if plan.kind == "async" else of_thread)(of_task()) if plan.resources else None
        work: Any
        if plan.group:
            work = task_group(  # type: ignore[call-overload]
                group_id="work",
                task_concurrency=plan.in_flight,
                item_policy=ItemPolicy(**of_items),
                default_args={"retries": 5},
            )(_steps).partial(group=plan.group, kind=plan.kind, options=options, shared=shared, client=client)
        elif plan.kind == "operator":
            work = Killable.partial(shared=shared, client=client, **options)
        else:
            work = task(**options)(on_loop if plan.kind == "async" else in_thread).partial(shared=shared, client=client)
        given = {None: items, "sync": listed(items), "async": awaited(items)}[plan.source]
        work = (work.spread(across=SHARES) if plan.spread else work).iterate(item=given)
        if plan.group:  # It takes none from its steps, and the fault needs the alarm.
            dag.get_task("work__shares" if plan.spread else "work").execution_timeout = options["execution_timeout"]
        task(task_id="prepare")(lambda: None)() >> items
        task(read)(getattr(work, "output", work))
    return dag
