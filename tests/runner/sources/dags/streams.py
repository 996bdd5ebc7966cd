import asyncio
import itertools
import socket
import threading
import time
from datetime import timedelta

from airflow.sdk import dag, task, task_group
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
from logbook import count, show, wait_for, write

from taskiter_runner import ItemPolicy, source


def same(x):
    return x


async def asame(x):
    return x


def over(name, values, work=same, **options):
    return task(work, task_id=name, **options).iterate(x=values)


@source
def numbers(stop):
    yield from range(stop)


@source
async def anumbers(stop):
    for number in range(stop):
        yield number


@dag(params={"step": 2})
def sources_that_work():
    @task
    def text():
        return "{{ data }}"

    @source
    def arguments(given, template, *, ti, params, ds=None, **context):
        yield from [given, template, ti.task_id, params["step"], context["dag"].dag_id, "{{ data }}"]

    @source
    def regrouped(values, params):
        group = []
        for value in values:
            if value % 3:
                group.append(value)
            if len(group) == params["step"]:
                yield group
                group.clear()

    @source
    async def evens(values):
        async for value in values:
            if value % 2 == 0:
                yield value

    @source
    def rows():
        yield {"x": 1, "y": 2}
        yield "no mapping"
        yield {"x": 3}

    def pair(x, y=None):
        return [x, y]

    @task_group
    def group(stop):
        over("grouped", numbers(stop))

    tolerant = ItemPolicy(tolerated_failures=1)
    upstream = over("upstream", range(9))
    group.expand(stop=[1, 3])
    show(
        over("arguments", arguments(text(), template="{{ params.step + 1 }}")),
        over("regrouped", regrouped(upstream)),
        over("async_over_a_result", evens(upstream), asame),
        over("async_over_a_source", evens(anumbers(500).map(lambda x: x + 1))),
        over("sync_over_a_source", regrouped(numbers(6)), asame),
        over("mapped", numbers(3).map(lambda x: 6 // x).map(str), item_policy=tolerant),
        over("in_processes", anumbers(3), item_policy=ItemPolicy(run_in="process")),
        task(pair, task_id="product").iterate(x=numbers(2), y=["{{ params.step }}", "b"]),
        task(pair, task_id="rows", item_policy=tolerant).iterate_kwargs(rows()),
    )


@dag
def sources_that_fail():
    def held(x, ti):
        write("ran", x)
        if x == 2:
            wait_for("raising")
        return x

    @source
    def breaks_once(ti):
        yield from range(3)
        if ti.try_number == 1:
            wait_for("ran", 3)
            write("raising")
            raise ConnectionError("page 2 is gone")
        yield 3

    @source
    async def raises(error):
        yield 0
        raise error

    @source
    def reordered(ti):
        yield from "abc" if ti.try_number == 1 else "dcba"

    def fails_on_b_at_first(x, ti):
        write("ran", x)
        assert x != "b" or ti.try_number > 1
        return x

    @source
    def locks():
        yield threading.Lock()

    @source
    def endless():
        try:
            yield from itertools.count()
        finally:
            write("closed")

    show(
        over("retried", breaks_once(), held, retries=1),
        over("keyed", reordered(), fails_on_b_at_first, retries=1, item_policy=ItemPolicy(key="{x}")),
        over("for_good", raises(AirflowFailException("no such list")), retries=1),
        over("cancelled", raises(asyncio.CancelledError())),
    )
    twins = ItemPolicy(key="{x}")
    over("twins", ["a", "b", "a", "c"], lambda x: write("ran", x), retries=1, item_policy=twins, task_concurrency=1)
    over("skipped", raises(AirflowSkipException()))
    over("unpicklable", locks(), item_policy=ItemPolicy(run_in="process"))
    over("fail_fast", endless(), lambda x: 1 / x, item_policy=ItemPolicy(fail_fast=True))


@dag(tags=["steered"])
def sources_that_are_stopped():
    @source
    def waits(how):
        try:
            yield 0
            wait_for("ran")
            if how == "for room":
                write("waiting")
                for number in itertools.count(1):
                    write("gave")
                    yield number
            with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
                client.connect(server.getsockname())
                write("waiting")
                client.makefile("rb").read() if how == "on a socket" else time.sleep(3600)
        finally:
            write("closed")

    @source
    async def awaits():
        try:
            yield 0
            await asyncio.to_thread(wait_for, "ran")
            write("waiting")
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            write("closed")

    def work(x):
        write("ran", count("gave"))
        if x:
            threading.Event().wait()

    over("ahead", waits("for room"), work, task_concurrency=2)
    over("reading", waits("on a socket"), work)
    over("awaiting", awaits(), work)
    over("blocked", waits("for ever"), work, execution_timeout=timedelta(hours=1))


sources_that_work()
sources_that_fail()
sources_that_are_stopped()
