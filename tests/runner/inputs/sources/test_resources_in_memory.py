"""The lives of resources within one try, in one process."""

import asyncio
import itertools
import threading

import pytest
from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import task

from taskiter_runner import ItemPolicy, resource, source
from taskiter_runner.testing import run_task

EVENTS = []
"""What has happened, to which resource, and on which thread."""
_numbers = itertools.count()


@pytest.fixture(autouse=True)
def _no_events():
    EVENTS.clear()


def write(what, name=None):
    EVENTS.append((what, name, threading.get_native_id()))


def lives():
    """By resource, the thread of each of its events, having checked that it was opened first and closed last, once."""
    by_name = {}
    for what, name, thread in EVENTS:
        by_name.setdefault(name, []).append((what, thread))
    for events in by_name.values():
        assert [what for what, _ in events] == ["opened", *["used"] * (len(events) - 2), "closed"]
    return [[thread for _, thread in events] for events in by_name.values()]


def thing(label="thing"):
    """It has no try, and what it yields could be taken for data: large, with a template in it, and unpicklable."""
    write("opened", name := f"{label} {next(_numbers)}")
    yield {"name": name, "text": "{{ data }}", "lock": threading.Lock(), "used": [0] * 300}
    write("closed", name)


of_task, of_thread = resource(thing), resource(per="thread")(thing)


def use(x, it, **_):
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


def over(work, it, xs=range(6), **more):
    return run_task(task(work, task_concurrency=2).partial(it=it, **more), {"x": xs})


def nested():
    arguments = {"it": of_task(), "padding": list(range(300)), "day": "{{ ti.index }}"}
    operator = PythonOperator.partial(task_id="nested", python_callable=use, op_kwargs=arguments)
    return run_task(operator, {"op_args": [[x] for x in range(6)]})


@pytest.mark.parametrize(
    "go",
    [
        pytest.param(lambda: over(plain, of_task()), id="sync"),
        pytest.param(lambda: over(use, of_task(), index="{{ ti.index }}"), id="templated"),
        pytest.param(lambda: over(awaiting, of_task()), id="sync_for_async"),
        nested,
    ],
)
def test_all_items_get_the_one_object_uncopied_and_unrendered(go):
    assert go().result == list(range(6))
    assert [len(events) - 2 for events in lives()] == [6]


def test_a_source_and_the_items_share_an_async_resource_which_is_closed_before_what_it_takes():
    @resource
    async def on_loop(inner):
        write("opened", "loop")
        async with asyncio.timeout(None):  # It must be left in the asyncio task that entered it.
            yield {"name": "loop", "loop": asyncio.get_running_loop(), "text": "{{ data }}", "used": []}
        await asyncio.sleep(0)
        write("closed", "loop")

    @source
    async def listed(it):
        assert it["loop"] is asyncio.get_running_loop()
        for x in range(6):
            yield use(x, it)

    over(awaiting, on_loop(of_task("inner")), listed(on_loop(of_task("inner"))))
    assert [len(events) - 2 for events in lives()] == [0, 12]
    assert [name.split()[0] for what, name, _ in EVENTS if what == "closed"] == ["loop", "inner"]


def test_a_source_has_its_own_on_its_thread():
    @source
    def own(it):
        yield from (use(x, it) for x in range(6))

    over(plain, of_task(), own(of_thread()))
    of_source, _ = lives()
    assert len(set(of_source)) == 1


@pytest.mark.parametrize("is_async", [False, True])
def test_a_resource_that_cannot_be_opened_fails_the_task_once_with_its_error(caplog, is_async):
    def refuses():
        write("opened")
        raise ConnectionError("too many clients")
        yield

    async def arefuses():
        yield next(refuses())

    alerts = []
    work = task(
        awaiting if is_async else plain,
        task_concurrency=4,
        item_policy=ItemPolicy(retries=2, tolerated_failures="100%"),
        on_failure_callback=lambda context: alerts.append(repr(context["exception"])),
    )
    ran = run_task(work.partial(it=resource(arefuses if is_async else refuses)()), {"x": range(50)})
    assert ran.state == "failed"
    assert [what for what, *_ in EVENTS] == ["opened"]
    assert alerts == ["ConnectionError('too many clients')"]
    assert "refuses could not be opened: ConnectionError: too many clients" in caplog.text


def never():
    yield from ()


def twice():
    yield from thing()
    yield


@pytest.mark.parametrize(("function", "words"), [(never, "ended without a yield"), (twice, "yielded a second time")])
def test_a_resource_must_yield_exactly_once(caplog, function, words):
    assert over(plain, resource(function)()).state == "failed"
    assert f"the resource {function.__name__} {words}" in caplog.text
