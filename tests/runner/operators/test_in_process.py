import sys

from taskiter_conformance.stack import Run

DAGS = "dags/in_process.py"


def test_dag_test_runs_retries_and_resumes_iterated_tasks(dags):
    dags.set_variable("in_process", "v")
    dags.sql("UPDATE dag SET is_paused = :paused WHERE dag_id = 'in_process'", paused=True)  # Against the scheduler.
    assert dags.spawn("dag-test", sys.executable, dags.home / "dags" / "in_process.py").wait(240) == 0, dags.output(
        "dag-test"
    )[-6000:]
    [(run_id,)] = dags.sql("SELECT run_id FROM dag_run WHERE dag_id = 'in_process'")
    run = Run(dags, "in_process", run_id)
    assert run.state == "success", dags.output("dag-test")[-6000:]
    assert run.xcom("show") == [[1, 1, "v", "v"], [2, 2, "v", "v"], [3, 1, "v", "v"]]
