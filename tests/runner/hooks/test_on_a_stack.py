import sys

import pytest

from taskiter_conformance.stack import Run

DAGS = ["dags/reusing.py", "../policy/dags/clock.py"]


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


def test_under_dag_test_each_task_goes_by_its_own_policy(dags):
    dags.sql("UPDATE dag SET is_paused = :paused WHERE dag_id = 'reusing_in_process'", paused=True)
    assert dags.spawn("dag-test", sys.executable, dags.home / "dags" / "reusing.py").wait(240) == 0
    [(run_id,)] = dags.sql("SELECT run_id FROM dag_run WHERE dag_id = 'reusing_in_process'")
    run = Run(dags, "reusing_in_process", run_id)
    assert [len({client for _, client in run.xcom(f"show_{task}")}) for task in ("asked", "not_asked")] == [1, 3]
