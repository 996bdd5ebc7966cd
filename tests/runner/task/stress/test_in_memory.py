"""Items that wait for threads, never suspend, or fail by the thousand."""

import asyncio
import contextvars
import gc
import threading
import weakref

import pytest
from airflow.sdk import BaseOperator, task
from airflow.triggers.base import BaseTrigger, TriggerEvent

from taskiter_runner import ItemPolicy
from taskiter_runner.testing import run_task


class Now(BaseTrigger):
    def serialize(self):
        return f"{__name__}.Now", {}

    async def run(self):
        yield TriggerEvent(None)


@pytest.mark.parametrize(
    "options",
    [{"deferrable": False}, {"deferrable": True}, {"deferrable": True, "item_policy": ItemPolicy(timeout=100)}],
    ids=["undeclared", "declared", "timed"],
)
def test_blocking_items_get_a_thread_each_although_the_first_defers(options):
    everybody = threading.Barrier(100)

    class FirstDefers(BaseOperator):
        def __init__(self, *, x, deferrable, **options):
            super().__init__(**options)
            self.x, self.deferrable = x, deferrable

        def execute(self, context):
            if self.x == 0:
                self.defer(trigger=Now(), method_name="finish")
            return everybody.wait(60) >= 0

        def finish(self, context, event):
            return True

    operator = FirstDefers.partial(task_id="work", task_concurrency=100, **options)
    assert run_task(operator, {"x": range(101)}).result == [True] * 101


def test_async_items_that_never_suspend_still_share_nothing():
    mark, holders = contextvars.ContextVar("mark", default=None), []

    @task(task_concurrency=1)
    async def work(x):
        found = mark.get()
        mark.set(x)
        if x % 4 == 1:
            holders.append(asyncio.current_task())
        if x % 4 == 2:
            holders.pop().cancel()
            await asyncio.sleep(0)
        if x % 4 == 3:
            asyncio.current_task().cancel()
        return [found, mark.get()]

    assert run_task(work, {"x": range(12)}).result == [[None, x] for x in range(12)]


@pytest.fixture
def collector_restored():
    yield
    gc.enable()


@pytest.mark.usefixtures("collector_restored")
@pytest.mark.parametrize(("kind", "limit"), [("function", 50), ("operator", 50), ("callbacks", 200)])
def test_a_failed_item_holds_on_to_nothing(kind, limit):
    class Payload:
        pass

    def parse(x, holder):
        alive.add(payload := Payload())
        holder.payload = payload
        try:
            (lambda: payload.missing + 1 if x % 2 else {}[payload and x])()
        except KeyError as error:
            raise ExceptionGroup("bad", [error]) from error

    class Parse(BaseOperator):
        def __init__(self, *, x, **options):
            super().__init__(**options)
            self.x = x

        def execute(self, context):
            return work(self.x, self)

    def work(x, holder=None):
        gc.disable()  # What waits for the collector can be gigabytes by then.
        most.append(len(alive))
        return max(most) if x == 999 else parse(x, holder or Payload())

    alive, most = weakref.WeakSet(), []
    options = {"task_concurrency": 1, "item_policy": ItemPolicy(tolerated_failures="100%")}
    if kind == "callbacks":
        options["on_failure_callback"] = lambda context: None
    target = task(work, **options) if kind == "function" else Parse.partial(task_id="parse", **options)
    result = run_task(target, {"x": range(1000)}).result
    # Half of the errors hold their payload themselves, and the first 100 failed operators wait for their callbacks.
    assert result[0] < limit
    assert len(result.failures) == 999
