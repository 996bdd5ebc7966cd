import sys

DAGS = "dags/plain.py"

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


def test_the_scheduler_can_judge_a_task_after_another_ones_failure_has_closed_its_session(dags):
    dags.trigger("slow_at_first", held=True)
    assert dags.spawn("asker", sys.executable, "-c", ASK_ABOUT_A_DETACHED_INSTANCE).wait() == 0, dags.output("asker")
