import sys

DAGS = "dags/switched_on.py"


def test_threads_loops_and_a_spawned_child_share_the_channel(run):
    assert run.states == {"mixed_callers": "success"}


def test_they_share_it_under_dag_test_too_and_leave_no_thread(dags):
    dags.sql("UPDATE dag SET is_paused = true")  # Or the scheduler would run the task too.
    process = dags.spawn("dag-test", sys.executable, dags.home / "dags" / "switched_on.py")
    assert process.wait(200) == 0, dags.output("dag-test")[-6000:]
