import sys

from taskiter_conformance.stack import in_dag_file

ASK_ABOUT_A_DETACHED_INSTANCE = """
from airflow.executors.local_executor import LocalExecutor
from airflow.models.taskinstance import TaskInstance
from airflow.utils.session import create_session
from sqlalchemy import select

from taskiter_conformance.stack.scripts.scheduler import spare_resumed_tasks

spare_resumed_tasks()
with create_session() as session:
    instance = session.scalars(select(TaskInstance)).first()
assert LocalExecutor().has_task(instance) is False
"""


if in_dag_file():
    from airflow.sdk import DAG, task

    with DAG("one_task", tags=["steered"]):
        task(lambda: None, task_id="work")()


def test_the_scheduler_can_judge_a_task_after_another_ones_failure_has_closed_its_session(dags):
    dags.trigger("one_task", held=True)
    assert dags.spawn("asker", sys.executable, "-c", ASK_ABOUT_A_DETACHED_INSTANCE).wait() == 0, dags.output("asker")
