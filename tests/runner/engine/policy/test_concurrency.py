import pytest

from taskiter_conformance.stack import in_dag_file

DAGS = ["dags/kit.py", "dags/clock.py"]


if in_dag_file():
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

    widths()


@pytest.mark.parametrize(("task", "width"), [("given", 40), ("lower_limit", 3), ("awaiting", 200)])
def test_as_many_items_run_at_once_as_the_first_option_that_is_set_allows(runs, notes, task, width):
    assert max(each["count"] for each in notes(runs("widths"), task, "inside")) == width


if in_dag_file():

    @dag
    def the_default_is_the_cpus_that_the_task_may_use():
        crowded("work", 1)

    the_default_is_the_cpus_that_the_task_may_use()

    if get_parsing_context().dag_id == "the_default_is_the_cpus_that_the_task_may_use":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def test_the_default_is_the_cpus_that_the_task_may_use(runs, notes):
    inside = notes(runs("the_default_is_the_cpus_that_the_task_may_use"), "work", "inside")
    assert [(each["index"], each["count"]) for each in inside] == [(0, 1), (1, 1), (2, 1)]


def test_sync_items_run_in_threads_and_async_ones_on_one_loop(runs, notes):
    run = runs("widths")
    assert len({each["thread"] for each in notes(run, "given", "inside")}) >= 40
    assert len({each["thread"] for each in notes(run, "awaiting", "inside")}) == 1
    assert len({each["loop"] for each in notes(run, "awaiting", "loop")}) == 1
