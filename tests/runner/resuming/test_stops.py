import signal

import psutil
import pytest

DAGS = ["dags/diary.py", "dags/stops.py"]

each_way = pytest.mark.parametrize("way", ["sigterm", "timeout"])
CAUSES = {"sigterm": "was told to stop", "timeout": "AirflowTaskTimeout"}


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@each_way
@pytest.mark.parametrize("moment", ["input", "fingerprint"])
def test_a_stop_before_the_first_item_runs_none(runs, diary, moment, way):
    run, task = runs("moments"), f"{moment}_{way}"
    assert run.states[task] == "failed"
    assert CAUSES[way] in run.log(task)
    assert not diary(task)


@each_way
def test_a_stop_kills_each_running_operator_once_and_keeps_only_what_had_finished(runs, diary, values, way):
    task = f"operators_{way}"
    assert values(runs("moments"), task) == [1, 1, 2, 2, 2, 2]
    assert sorted(diary(f"{task} started")) == ["2", "3", "4"]
    assert sorted(diary(f"{task} killed")) == [f"{x} False default" for x in (2, 3, 4)]


@each_way
def test_a_stop_cancels_coroutines(runs, diary, values, way):
    task = f"coroutines_{way}"
    assert values(runs("moments"), task) == [1, 2, 2, 2]
    assert sorted(diary(f"{task} started")) == sorted(diary(f"{task} cancelled")) == ["1", "2"]


@each_way
def test_a_stop_after_the_last_item_fails_the_try_and_the_retry_runs_nothing(runs, diary, way):
    run, task = runs("moments"), f"after_last_{way}"
    assert (run.states[task], run.tries[task]) == ("success", 2)
    assert diary(task) == ["0"]


@pytest.mark.parametrize("task", ["on_kill_sigterm", "on_kill_timeout", "callback_sigterm"])
def test_the_process_ends_whatever_hangs(runs, diary, task):
    assert runs("hangs").states[task] == "failed"
    (pid,) = diary(task)
    assert is_gone(pid)


def test_execution_timeout_bounds_the_whole_task(runs):
    assert runs("hangs").states["each_within_the_timeout"] == "failed"
    assert "AirflowTaskTimeout" in runs("hangs").log("each_within_the_timeout")


def test_no_child_process_is_left_however_it_was_started(runs, diary):
    run = runs("hangs")
    assert run.states["nested"] == "failed"
    children = diary("children")
    assert len(children) == 4
    run.stack.wait_until(lambda: all(map(is_gone, children)), "the children to end", 20)


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL], ids=["terminated", "dead"])
def test_the_run_stops_with_its_supervisor(dags, diary, signum):
    run = dags.trigger("waits", held=True)
    supervisor = run.execute("work")
    (pid,) = dags.wait_until(lambda: diary(f"{run.run_id} started"))
    supervisor.send_signal(signum)
    dags.wait_until(lambda: is_gone(pid), "the task to end", 40)
    supervisor.wait()
    assert len(diary(f"{run.run_id} killed")) == len(diary(f"{run.run_id} started")) == 1
    assert run.states["work"] == ("failed" if signum == signal.SIGTERM else "running")
    if signum == signal.SIGKILL:
        run.mark("work")  # Or the scheduler would wait minutes for its heartbeat.
