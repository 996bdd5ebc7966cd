import asyncio
import os
import threading
import time

from airflow.sdk import dag, get_parsing_context, task
from kit import note


class Crowd:
    """Lets nobody go until so many are inside at once, and notes how many there were."""

    def __init__(self, size):
        self.size, self.inside, self.is_open = size, set(), False

    def enter(self, x):
        self.inside.add(x)
        self.is_open |= len(self.inside) >= self.size
        note("inside", count=len(self.inside), thread=threading.get_ident())


def crowded(task_id, size, **options):
    crowd = Crowd(size)

    @task(task_id=task_id, **options)
    def work(x):
        crowd.enter(x)
        while time.sleep(0.02) or not crowd.is_open:
            pass
        crowd.inside.remove(x)

    work.iterate(x=range(3 * size))


@dag
def widths():
    crowded("given", 40, task_concurrency=40, max_active_tis_per_dag=2)
    crowded("lower_limit", 3, max_active_tis_per_dag=5, max_active_tis_per_dagrun=3)
    crowd = Crowd(200)

    @task(task_concurrency=200)
    async def awaiting(x):
        crowd.enter(x)
        while await asyncio.sleep(0.02) or not crowd.is_open:
            pass
        crowd.inside.remove(x)
        note("loop", loop=id(asyncio.get_running_loop()))

    awaiting.iterate(x=range(400))


@dag
def the_default_is_the_cpus_that_the_task_may_use():
    crowded("work", 1)


if get_parsing_context().dag_id == "the_default_is_the_cpus_that_the_task_may_use":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

widths()
the_default_is_the_cpus_that_the_task_may_use()
