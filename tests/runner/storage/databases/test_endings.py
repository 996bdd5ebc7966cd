from taskiter_conformance.stack import in_dag_file

if in_dag_file():
    import os
    import resource
    from pathlib import Path

    from airflow.sdk import dag, task
    from airflow.sdk.exceptions import AirflowSkipException

    FAILED = Path(os.environ["AIRFLOW_HOME"], "emptied.failed")

    @dag
    def a_skipped_task_removes_its_checkpoint():
        @task
        def work(x):
            raise AirflowSkipException

        @task(retries=1)
        def emptied(x):
            if x:
                FAILED.touch()
                raise ValueError("the next try has no input")

        work.iterate(x=range(3))
        emptied.iterate(x=[] if FAILED.exists() else [0, 1])

    a_skipped_task_removes_its_checkpoint()


def test_a_skipped_task_removes_its_checkpoint(run, state_keys):
    assert run.states == {"work": "skipped", "emptied": "skipped"}
    assert not [key for key in state_keys(run) if "checkpoint" in key]


if in_dag_file():

    @dag
    def a_full_temporary_folder_fails_the_task_with_the_way_out():
        @task
        def work(x):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
            return os.urandom(600_000).hex()

        work.iterate(x=range(3))

    a_full_temporary_folder_fails_the_task_with_the_way_out()


def test_a_full_temporary_folder_fails_the_task_with_the_way_out(run):
    assert run.states == {"work": "failed"}
    assert "results can't be kept in the temporary folder" in run.log("work")
    assert "set TMPDIR on the worker" in run.log("work")
