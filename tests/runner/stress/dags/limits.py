"""Items that run into time limits, and that wait for threads."""

import asyncio
import contextvars
import threading

from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.providers.http.operators.http import HttpOperator
from airflow.sdk import BaseOperator, dag, task
from airflow.triggers.base import BaseTrigger, TriggerEvent

from taskiter_runner import ItemPolicy


@task(trigger_rule="all_done", multiple_outputs=False)
def shown(results):
    return {name: [list(each), [failure.error for failure in each.failures]] for name, each in results.items()}


class Now(BaseTrigger):
    def serialize(self):
        return "limits.Now", {}

    async def run(self):
        yield TriggerEvent(None)


WIDTH = 100
everybody = threading.Barrier(WIDTH)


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


@dag
def blocking_items_get_a_thread_each_although_the_first_defers():
    def over(name, **options):
        return FirstDefers.partial(task_id=name, task_concurrency=WIDTH, **options).iterate(x=range(WIDTH + 1)).output

    shown(
        {
            "undeclared": over("undeclared", deferrable=False),
            "declared": over("declared", deferrable=True),
            "timed": over("timed", deferrable=True, item_policy=ItemPolicy(timeout=100)),
        }
    )


MARK = contextvars.ContextVar("mark", default=None)


@dag
def async_items_that_never_suspend_still_share_nothing():
    holders = []

    @task(task_concurrency=1)
    async def work(x):
        found = MARK.get()
        MARK.set(x)
        if x % 4 == 1:
            holders.append(asyncio.current_task())
        if x % 4 == 2:
            holders.pop().cancel()
            await asyncio.sleep(0)
        if x % 4 == 3:
            asyncio.current_task().cancel()
        return [found, MARK.get()]

    shown({"work": work.iterate(x=range(12))})


@dag(tags=["steered"])
def interrupted():
    options = {"task_concurrency": 1, "item_policy": ItemPolicy(timeout=3, tolerated_failures=2)}
    database = {"conn_id": "postgres", "handler": lambda cursor: cursor.fetchone()[0]}
    queries = SQLExecuteQueryOperator.partial(task_id="postgres", **database, **options).iterate(
        sql=["SELECT pg_sleep(600)"] * 2 + ["SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"]
    )
    calls = HttpOperator.partial(task_id="http", http_conn_id="silent", method="GET", **options).iterate(
        endpoint=["never", "never", "count"]
    )
    shown({"postgres": queries.output, "http": calls.output})


blocking_items_get_a_thread_each_although_the_first_defers()
async_items_that_never_suspend_still_share_nothing()
interrupted()
