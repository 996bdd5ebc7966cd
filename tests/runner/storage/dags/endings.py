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


@dag
def a_full_temporary_folder_fails_the_task_with_the_way_out():
    @task
    def work(x):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
        return os.urandom(600_000).hex()

    work.iterate(x=range(3))


a_skipped_task_removes_its_checkpoint()
a_full_temporary_folder_fails_the_task_with_the_way_out()
