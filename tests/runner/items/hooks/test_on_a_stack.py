import sys

import pytest

from taskiter_conformance.stack import Run, in_dag_file

DAGS = "../../engine/policy/dags/clock.py"


if in_dag_file("reusing.py"):
    # Items that return which client they got. When this file is run, it calls dag.test().

    import os
    import threading
    import time
    import uuid
    from functools import cached_property

    from airflow.sdk import DAG, BaseHook, task
    from clock import LONG, skip_ahead

    from taskiter_runner import ItemPolicy

    class SlowHook(BaseHook):
        def __init__(self, seconds=0):
            super().__init__()
            self.seconds = seconds

        @cached_property
        def client(self):
            time.sleep(self.seconds)
            return Client()

    class Client:
        def __init__(self):
            self.name = uuid.uuid4().hex

    @task
    def which(x):
        return [f"{os.getpid()} {threading.get_ident()}", SlowHook().client.name]

    @task
    async def awaited(x):
        return SlowHook().client.name

    @task
    def slow(x):
        SlowHook(0.2).client  # noqa: B018

    used, may_end = [], threading.Lock()
    may_end.acquire()  # Unlike a wait for an event, one for a lock can't be interrupted.

    @task
    def troubled(trouble):
        used.append(SlowHook().client.name)
        if trouble == "hang":
            skip_ahead()
            may_end.acquire()
        elif trouble == "raise":
            raise OSError
        elif trouble == "release":
            may_end.release()
        return [used.index(each) for each in used]

    @task
    def show(results):
        return list(results)

    def add(function, name, values, width=1, **policy):
        iterated = function.override(task_id=name, task_concurrency=width, item_policy=ItemPolicy(**policy))
        show.override(task_id=f"show_{name}")(iterated.iterate(**values))

    with DAG("reusing"):
        add(which, "threads", {"x": range(40)}, 4, reuse_hooks=True)
        add(which, "processes", {"x": range(40)}, 2, reuse_hooks=True, run_in="process")
        add(awaited, "awaited", {"x": range(4)}, reuse_hooks=True)
        troubles = {"trouble": ["", "hang", "release", "", "raise", "", ""]}
        add(troubled, "troubled", troubles, reuse_hooks=True, timeout=LONG, tolerated_failures=2)
        for run_in in ("thread", "process"):
            slow.override(task_id=f"slow_{run_in}", task_concurrency=2, item_policy=ItemPolicy(run_in=run_in)).iterate(
                x=range(24)
            )


@pytest.mark.parametrize(("task", "width"), [("threads", 4), ("processes", 2)])
def test_each_thread_or_worker_has_one_client(runs, task, width):
    pairs = {tuple(each) for each in runs("reusing").xcom(f"show_{task}")}
    assert len(pairs) == len({place for place, _ in pairs}) == len({client for _, client in pairs}) <= width


def test_async_items_keep_their_own_clients(runs):
    assert len(set(runs("reusing").xcom("show_awaited"))) == 4


def test_the_client_of_an_item_that_timed_out_or_failed_is_not_used_again(runs):
    assert runs("reusing").xcom("show_troubled")[-1] == [0, 0, 2, 2, 2, 5, 5]


@pytest.mark.parametrize("task", ["slow_thread", "slow_process"])
def test_the_log_names_the_option_once_if_items_mostly_build_a_hook(runs, task):
    assert runs("reusing").log(task).count("setting up the same SlowHook") == 1


if in_dag_file("reusing.py"):
    with DAG("reusing_in_process", tags=["steered"]) as dag:
        add(which, "asked", {"x": range(3)}, reuse_hooks=True)
        add(which, "not_asked", {"x": range(3)})

    if __name__ == "__main__":
        dag.test()


def test_under_dag_test_each_task_goes_by_its_own_policy(dags):
    dags.sql("UPDATE dag SET is_paused = :paused WHERE dag_id = 'reusing_in_process'", paused=True)
    assert dags.spawn("dag-test", sys.executable, dags.home / "dags" / "reusing.py").wait(240) == 0
    [(run_id,)] = dags.sql("SELECT run_id FROM dag_run WHERE dag_id = 'reusing_in_process'")
    run = Run(dags, "reusing_in_process", run_id)
    assert [len({client for _, client in run.xcom(f"show_{task}")}) for task in ("asked", "not_asked")] == [1, 3]
