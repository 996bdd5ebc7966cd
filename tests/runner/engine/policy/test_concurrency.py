import asyncio
import threading
import time

import pytest
from airflow.sdk import task

from taskiter_conformance.stack import in_dag_file
from taskiter_runner.testing import run_task

DAGS = ["dags/kit.py", "dags/clock.py"]


class Crowd:
    """Lets nobody go until so many are inside at once, and notes how many there were, and on which threads."""

    def __init__(self, size):
        self.size, self.inside, self.counts, self.threads, self.is_open = size, set(), [], set(), False

    def enter(self, x):
        self.inside.add(x)
        self.counts.append(count := len(self.inside))
        self.threads.add(threading.get_ident())
        if count >= self.size:
            self.is_open = True


@pytest.mark.parametrize(
    ("options", "width"),
    [
        ({"task_concurrency": 40, "max_active_tis_per_dag": 2}, 40),
        ({"max_active_tis_per_dag": 5, "max_active_tis_per_dagrun": 3}, 3),
    ],
)
def test_as_many_threads_run_items_at_once_as_the_first_option_that_is_set_allows(options, width):
    crowd = Crowd(width)

    @task(**options)
    def work(x):
        crowd.enter(x)
        while time.sleep(0.02) or not crowd.is_open:
            pass
        crowd.inside.remove(x)

    assert run_task(work, {"x": range(3 * width)}).state == "success"
    assert max(crowd.counts) == width
    assert len(crowd.threads) >= width


def test_async_items_run_at_once_on_one_loop():
    crowd, loops = Crowd(200), set()

    @task(task_concurrency=200)
    async def work(x):
        crowd.enter(x)
        while await asyncio.sleep(0.02) or not crowd.is_open:
            pass
        crowd.inside.remove(x)
        loops.add(asyncio.get_running_loop())

    assert run_task(work, {"x": range(400)}).state == "success"
    assert (max(crowd.counts), len(crowd.threads), len(loops)) == (200, 1, 1)


if in_dag_file():
    import os
    import time

    from airflow.sdk import dag, get_parsing_context, task
    from kit import note

    @dag
    def the_default_is_the_cpus_that_the_task_may_use():
        inside = set()

        @task
        def work(x):
            inside.add(x)
            note("inside", count=len(inside))
            time.sleep(0.02)
            inside.remove(x)

        work.iterate(x=range(3))

    the_default_is_the_cpus_that_the_task_may_use()

    if get_parsing_context().dag_id == "the_default_is_the_cpus_that_the_task_may_use":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def test_the_default_is_the_cpus_that_the_task_may_use(run, notes):
    inside = notes(run, "work", "inside")
    assert [(each["index"], each["count"]) for each in inside] == [(0, 1), (1, 1), (2, 1)]
