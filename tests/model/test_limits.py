"""Limits and the brake over several tries, shares and Dag runs."""

from itertools import pairwise

import pytest
from airflow.sdk import task, task_group

from taskiter_runner import ItemPolicy, Limit
from taskiter_runner.task import lanes

from .play import stage
from .series import Runs
from .viewed import Run


@pytest.fixture(scope="module", autouse=True)
def _stage():
    with stage():
        yield


def braked(kind, work, **policy):
    policy["tolerated_failures"] = "50%"
    if kind == "task":
        return task(work, task_id="work", task_concurrency=1, item_policy=ItemPolicy(stop_after=3, **policy))
    step = task(work, task_id="call", item_policy=ItemPolicy(stop_after=3))
    return task_group(group_id="work", task_concurrency=1, item_policy=ItemPolicy(**policy))(lambda x: step(x))


@pytest.mark.parametrize("kind", ["task", "step"])
def test_the_bad_items_of_an_earlier_try_do_not_pull_the_brake(kind):
    down = set(range(30, 40))
    run = Run(lambda: braked(kind, lambda x: 1 / (x % 4 and x not in down)).iterate(x=range(40)))
    assert run.instances[-1].state == "failed"
    down.clear()
    run.rerun("--failed")
    assert run.instances[-1].state == "success"


@pytest.mark.parametrize("kind", ["task", "step"])
def test_nor_do_those_of_an_earlier_run(kind):
    runs, ran = Runs(), []
    for size in (40, 42):
        ran.clear()
        work = braked(kind, lambda x: ran.append(x) or 1 / (x % 4), key="{x}", incremental=True)
        runs.run(lambda work=work, size=size: work.iterate(x=range(size)))
    assert ran == [*range(0, 41, 4), 41]


@pytest.mark.parametrize("limit", ["1/0.4s", Limit("1/0.4s", per="all{x:.0}"), Limit("10/0.4s", cost=lambda x: 6)])
def test_shares_that_run_in_turn_keep_the_rate_together(limit):
    starts = []  # By the runner's clock, which skips its waits here.

    def define():
        options = {"max_active_tis_per_dagrun": 1, "item_policy": ItemPolicy(rate_limit=limit)}
        task(lambda x: starts.append(lanes.monotonic()), task_id="work", **options).spread(across=3).iterate(x=[*"abc"])

    Run(define, across=3)
    assert [after - before >= 0.4 for before, after in pairwise(starts)] == [True, True]
