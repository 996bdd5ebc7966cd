"""The tries of one task, each with the Dag and the faults that a test gives it."""

import contextvars

from airflow.sdk import DAG, BaseOperator

from .histories import Kill, Step
from .reference import Try
from .server import DAG_ID, Server
from .worker import Process, current_process

KILLED = Step(kill=Kill(hard=True, at="by hand"))


class Tries:
    """Those of the task ``work``, which comes after ``truncate``."""

    def __init__(self):
        self.server = Server()
        self.upstream, self.instance = self.server.add("truncate"), self.server.add("work", retries=3)
        self.run_upstream()

    def run_upstream(self):
        self.server.start(self.upstream)
        self.server.end(self.upstream, "success")

    def run(self, define, step=None):
        with DAG(DAG_ID, auto_register=False) as dag:
            BaseOperator(task_id="truncate") >> define()
        process = Process(self.server, None, self.instance, step or Step(), facts := Try(), [], None)
        contextvars.copy_context().run(process.run, dag.get_task("work"))
        return facts

    @property
    def number(self):
        return self.instance.try_number


def die():
    """Once all that has finished is stored."""
    current_process().be_slow()
    current_process().be_slow()
    current_process().kill()
