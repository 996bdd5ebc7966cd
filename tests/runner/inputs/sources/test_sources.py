import signal

import pytest

from taskiter_conformance.stack import in_dag_file

DAGS = "dags/logbook.py"


@pytest.fixture
def works(runs):
    return runs("sources_that_work")


@pytest.fixture
def fails(runs):
    return runs("sources_that_fail")


if in_dag_file():
    import asyncio
    import itertools
    import socket
    import threading
    import time
    from datetime import timedelta

    from airflow.sdk import dag, task, task_group
    from airflow.sdk.exceptions import AirflowFailException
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

    @dag
    def sources_that_work():
        @source
        async def evens(values):
            async for value in values:
                if value % 2 == 0:
                    yield value

        @task_group
        def group(stop):
            over("grouped", numbers(stop))

        group.expand(stop=[1, 3])
        show(
            over("async_over_a_result", evens(over("upstream", range(9))), asame),
            over("in_processes", anumbers(3), item_policy=ItemPolicy(run_in="process")),
        )

    sources_that_work()


def test_an_async_source_filters_a_result(works):
    assert works.xcom("seen")["async_over_a_result"] == [0, 2, 4, 6, 8]


def test_a_source_feeds_processes_and_the_tasks_of_a_mapped_group(works):
    assert works.xcom("seen")["in_processes"] == [0, 1, 2]
    assert [works.xcom(f"group.grouped[{index}]", "taskiter.report")["total"] for index in (0, 1)] == [1, 3]


def test_when_a_source_raises_the_running_items_finish_and_are_kept(fails, book):
    assert sorted((each.try_number, each.value) for each in book(fails, "retried", "ran")) == [
        *[(1, 0), (1, 1), (1, 2)],
        (2, 3),
    ]
    assert fails.xcom("seen")["retried"] == [0, 1, 2, 3]
    assert "The source breaks_once failed after 3 values: ConnectionError: page 2 is gone" in fails.log("retried", 1)
    last_error = [each for each in fails.log_records("retried", 1) if each.get("error_detail")][-1]
    assert last_error["error_detail"][0]["frames"][-1]["name"] == "breaks_once"


def test_the_items_before_a_duplicate_key_finish_and_are_kept(fails, book):
    assert (fails.states["twins"], fails.tries["twins"]) == ("failed", 1)
    assert [each.value for each in book(fails, "twins", "ran")] == ["a", "b"]
    assert fails.xcom("twins", "taskiter.report")["counts"]["success"] == 2
    assert "twins[0] and twins[2] have the same key, 'a'" in fails.log("twins")


def test_a_retry_keeps_outcomes_by_key(fails, book):
    assert sorted(each.value for each in book(fails, "keyed", "ran") if each.try_number == 2) == ["b", "d"]
    assert fails.xcom("seen")["keyed"] == list("dcba")


def test_a_sources_error_decides_how_the_task_ends_and_leaves_no_result(fails):
    assert [fails.states[task] for task in ("for_good", "cancelled")] == ["failed", "failed"]
    assert fails.tries["for_good"] == 1
    assert (fails.xcom("seen")["for_good"], fails.xcom("seen")["cancelled"]) == ([], [])


def test_a_value_that_cannot_be_pickled_is_blamed_on_its_source(fails):
    assert "the item from the source locks can't be sent to a worker process" in fails.log("unpicklable")
    assert "unpicklable[0] from the source locks can't be fingerprinted" in fails.log("unpicklable")


if in_dag_file():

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

        show(
            over("retried", breaks_once(), held, retries=1),
            over("keyed", reordered(), fails_on_b_at_first, retries=1, item_policy=ItemPolicy(key="{x}")),
            over("for_good", raises(AirflowFailException("no such list")), retries=1),
            over("cancelled", raises(asyncio.CancelledError())),
        )
        twins = ItemPolicy(key="{x}")
        over("twins", ["a", "b", "a", "c"], lambda x: write("ran", x), retries=1, item_policy=twins, task_concurrency=1)
        over("unpicklable", locks(), item_policy=ItemPolicy(run_in="process"))

    sources_that_fail()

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

    sources_that_are_stopped()


def test_a_stop_closes_a_source_and_names_one_that_is_blocked(dags, book):
    run = dags.trigger("sources_that_are_stopped")
    for task in ("ahead", "reading", "awaiting", "blocked"):
        dags.wait_until(lambda task=task: book(run, task, "waiting"))
        if task == "ahead":
            dags.wait_until(lambda: len(book(run, "ahead", "ran")) == 3)
        run.process(task).send_signal(signal.SIGALRM if task == "blocked" else signal.SIGTERM)  # As a timeout does.
    assert set(run.wait().states.values()) == {"failed"}
    assert [len(book(run, task, "closed")) for task in ("ahead", "reading", "awaiting", "blocked")] == [1, 1, 1, 0]
    assert len(book(run, "ahead", "gave")) < 200
    assert "The source waits had given 1 value and had not ended; it was at line" in run.log("blocked")
    assert "The source waits is blocked" in run.log("blocked")
