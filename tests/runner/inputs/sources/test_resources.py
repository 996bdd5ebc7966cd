from itertools import accumulate

import pytest

from taskiter_conformance.stack import in_dag_file

DAGS = ["dags/logbook.py", "../../engine/policy/dags/clock.py"]


@pytest.fixture
def works(runs):
    return runs("resources_that_work")


@pytest.fixture
def fails(runs):
    return runs("resources_that_fail")


@pytest.fixture
def lives(book):
    """By resource, its entries, having checked that it was opened first and closed last, each once."""

    def read(run, task):
        by_name = {}
        for entry in book(run, task, "opened", "used", "closed"):
            by_name.setdefault(entry.value, []).append(entry)
        assert by_name
        for entries in by_name.values():
            assert [each.what for each in entries] == ["opened", *["used"] * (len(entries) - 2), "closed"]
        return by_name

    return read


@pytest.mark.parametrize("task", ["threads", "processes", "deferring"])
def test_each_thread_opens_uses_and_closes_its_own_outside_the_timeout(works, lives, task):
    assert works.xcom("seen")[task] == list(range(6))
    places = [{each.where for each in entries} for name, entries in lives(works, task).items() if "inner" not in name]
    assert [len(each) for each in places] in ([1, 1], [1] * (task == "deferring"))


def test_each_process_and_each_share_has_its_own(works, lives, book):
    assert works.xcom("seen")["async_processes"] == works.xcom("seen")["spread"] == list(range(6))
    processes = {each.where.partition("/")[0] for each in book(works, "async_processes", "used")}
    assert len(lives(works, "async_processes")) == len(processes)
    assert len(lives(works, "spread__shares")) == 2


def test_that_of_an_item_which_timed_out_is_not_used_again_and_is_closed_in_the_end(works, lives, book):
    assert works.xcom("seen")["timed_out"] == list(range(1, 6))
    (hung,) = book(works, "timed_out", "hung")
    (entries,) = (each for each in lives(works, "timed_out").values() if each[0].where == hung.where)
    assert len(entries) == 3
    steps = [1 if each.what == "opened" else -1 for each in book(works, "timed_out", "opened", "closed")]
    assert max(accumulate(steps)) <= 2


def test_a_resource_that_a_process_cannot_open_fails_the_task_once_with_its_error(fails, book):
    task = "process_unopened"
    assert fails.states[task] == "failed"
    assert len(book(fails, task, "opened")) == 1
    assert [each.value for each in book(fails, task, "alert")] == ["ConnectionError('too many clients')"]
    assert "refuses could not be opened: ConnectionError: too many clients" in fails.log(task)


@pytest.mark.parametrize(("task", "tries"), [("unclosed", {1, 2}), ("process_unclosed", {1, 2}), ("unbuffered", {1})])
def test_a_failing_teardown_fails_the_try_and_its_items_run_again_unless_it_holds_nothing(fails, book, task, tries):
    assert (fails.tries[task], fails.xcom("seen")[task]) == (2, list(range(6)))
    assert sorted(each.try_number for each in book(fails, task, "used")) == sorted([*tries] * 6)
    assert {each.try_number for each in book(fails, task, "opened")} == tries
    assert "The resource sticks could not be closed: OSError: can't flush" in fails.log(task, 1)


@pytest.mark.parametrize("task", ["process_emptied", "async_emptied"])
def test_a_set_up_that_empties_a_file_fails_the_retry_and_the_next_runs_every_item(fails, book, task):
    assert (fails.states[task], fails.tries[task]) == ("success", 3)
    assert 'with mode "a"' in fails.log(task, 2)
    assert sorted(each.value for each in book(fails, task, "wrote") if each.try_number == 3) == list(range(6))


def test_its_arguments_are_input_and_its_object_is_not(fails, lives):
    for task, again in [("same_arguments", 1), ("other_arguments", 6)]:
        assert [len(entries) - 2 for entries in lives(fails, task).values()] == [6, again]


if in_dag_file("sharing.py"):
    import asyncio
    import itertools
    import os
    import socket
    import threading
    import time

    from airflow.sdk import BaseOperator, dag, task
    from airflow.triggers.base import BaseTrigger, TriggerEvent
    from clock import LONG, skip_ahead
    from logbook import count, show, wait_for, write

    from taskiter_runner import ItemPolicy, resource

    _numbers = itertools.count()

    def thing(label="thing", *, inner=None, is_slow=False):
        """It has no try, and what it yields could be taken for data: large, with a template in it, and unpicklable."""
        name = f"{label} {os.getpid()}.{next(_numbers)}"
        write("opened", name)
        if is_slow:
            skip_ahead()
            write("took long")
            wait_for("took long", 2)  # The other thread's must not come while this one's item is running.
        yield {"name": name, "label": label, "text": "{{ data }}", "lock": threading.Lock(), "used": [0] * 300}
        write("closed", name)

    of_task, of_thread = resource(thing), resource(per="thread")(thing)

    @resource
    async def on_loop(inner=None):
        write("opened", name := f"loop {os.getpid()}")
        async with asyncio.timeout(None):  # It must be left in the asyncio task that entered it.
            yield {"name": name, "loop": asyncio.get_running_loop(), "text": "{{ data }}", "used": []}
        await asyncio.sleep(0)
        write("closed", name)

    def use(x, it):
        assert it["text"] == "{{ data }}"
        it["used"].append(x)
        write("used", it["name"])
        return x

    def plain(x, it):
        return use(x, it)

    async def awaiting(x, it):
        assert it.get("loop", asyncio.get_running_loop()) is asyncio.get_running_loop()
        await asyncio.sleep(0)
        return use(x, it)

    def over(name, work, it, xs=range(6), *, width=2, retries=0, **policy):
        made = task(work, task_id=name, task_concurrency=width, retries=retries, item_policy=ItemPolicy(**policy))
        return made.partial(it=it).iterate(x=xs)

    class Threaded(BaseTrigger):
        def serialize(self):
            return "sharing.Threaded", {}

        async def run(self):
            await asyncio.gather(*(asyncio.to_thread(time.sleep, 0.02) for _ in range(6)))
            yield TriggerEvent(None)

    class Deferring(BaseOperator):
        def __init__(self, *, x, it, **kwargs):
            super().__init__(**kwargs)
            self.x, self.it, self.name = x, it, it["name"]

        def execute(self, context):
            use(self.x, self.it)
            self.defer(trigger=Threaded(), method_name="finish")

        def finish(self, context, event):
            return use(self.x, self.it)

    @dag
    def resources_that_work():
        def side_by_side(x, it):
            use(x, it)
            wait_for("used", 2)
            return x

        def hangs_once(x, it):
            use(x, it)
            if x == 0 and not count("hung"):
                write("hung")
                skip_ahead()
                time.sleep(3600)
            return x

        show(
            over("threads", side_by_side, of_thread(is_slow=True), timeout=LONG),
            over("timed_out", hangs_once, of_thread(), width=1, timeout=LONG, tolerated_failures=1),
            over(
                "processes",
                side_by_side,
                of_thread(is_slow=True, inner=of_task("inner")),
                run_in="process",
                timeout=LONG,
            ),
            over("async_processes", awaiting, on_loop(), run_in="process"),
            Deferring.partial(task_id="deferring", it=of_thread(), task_concurrency=2).iterate(x=range(6)).output,
            task(plain, task_id="spread").partial(it=of_task()).spread(across=2).iterate(x=range(6)),
        )

    resources_that_work()

    @dag
    def resources_that_fail():
        def refuses():
            write("opened")
            raise ConnectionError("too many clients")
            yield

        def sticks(ti):
            yield from thing()
            if ti.try_number == 1:
                raise OSError("can't flush")

        def fails_at_first(x, it, ti):
            use(x, it)
            assert x or ti.try_number > 1

        def empties(ti):
            with open(os.path.join(os.environ["AIRFLOW_HOME"], f"{ti.task_id}.out"), "w") as file:
                yield file

        async def aempties(ti):
            for file in empties(ti):
                yield file

        def writes(x, it, ti):
            assert x or ti.try_number > 1
            print(x, file=it)
            write("wrote", x)

        async def awrites(x, it, ti):
            writes(x, it, ti)

        def alert(context):
            write("alert", repr(context["exception"]), context["ti"])

        policy = ItemPolicy(retries=2, tolerated_failures="100%", run_in="process")
        made = task(
            plain, task_id="process_unopened", task_concurrency=1, item_policy=policy, on_failure_callback=alert
        )
        made.partial(it=resource(refuses)()).iterate(x=range(50))
        over("process_emptied", writes, resource(empties)(), width=1, retries=2, run_in="process")
        over("async_emptied", awrites, resource(aempties)(), retries=2)
        over("same_arguments", fails_at_first, of_task("{{ run_id }}"), retries=1)
        over("other_arguments", fails_at_first, of_task("{{ ti.try_number }}"), retries=1)
        show(
            over("unclosed", plain, resource(sticks)(), retries=1),
            over("process_unclosed", plain, resource(sticks)(), retries=1, run_in="process"),
            over("unbuffered", plain, resource(buffered=False)(sticks)(), retries=1),
        )

    resources_that_fail()

    @dag(tags=["steered"])
    def resources_that_are_stopped():
        def blocks(x, it):
            use(x, it)
            wait_for("used", 2)
            if x == 0:
                threading.Event().wait()

        def reads(x, it):
            with (
                socket.create_server(("127.0.0.1", 0)) as server,
                socket.create_connection(server.getsockname()) as client,
            ):
                use(x, it)
                client.makefile("rb").read()

        async def waits(x, it):
            use(x, it)
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0)
                write("cancelled")

        over("threads", blocks, of_thread(inner=of_task("inner")), range(2))
        over("processes", blocks, of_thread(inner=of_task("inner")), range(2), run_in="process")
        over("reading", reads, of_thread(), range(2))
        over("async", waits, on_loop(of_task("inner")), range(2))

    resources_that_are_stopped()


def test_a_stop_closes_each_once_and_after_the_items(dags, book, lives):
    run = dags.trigger("resources_that_are_stopped")
    for task in ("threads", "processes", "reading", "async"):
        dags.wait_until(lambda task=task: len(book(run, task, "used")) == 2)
        run.process(task).terminate()
        run.wait_for(task, "failed")
    run.wait()
    assert [len(lives(run, task)) for task in ("threads", "processes", "async")] == [3, 4, 2]
    assert [each.what for each in book(run, "async", "cancelled", "closed")] == ["cancelled"] * 2 + ["closed"] * 2
    assert [len({each.where for each in entries}) for entries in lives(run, "reading").values()] == [1, 1]
