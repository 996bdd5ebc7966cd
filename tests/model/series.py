"""Runs of a Dag in a row, with no fault but those of its own tasks."""

import contextvars
import json
from datetime import timedelta

from airflow.sdk import DAG

from .histories import Step
from .reference import Try
from .server import DAG_ID, RUN_AFTER, Server
from .worker import Process

HOUR, DAY = timedelta(hours=1), timedelta(days=1)


class Runs:
    def __init__(self):
        self.server = Server("none")

    def run(self, define, later=timedelta(), fails="", **of_dag):
        """Every task runs, however those before it have ended. One that should have been skipped is marked so."""
        self.server = server = Server(f"run{len(self.server.runs)}", self.server)
        server.date = RUN_AFTER + later
        with DAG(DAG_ID, auto_register=False, **of_dag) as dag:
            define()
        for node in dag.topological_sort():
            process = Process(server, None, server.add(node.task_id), Step(fails=fails), Try(), [], None)
            contextvars.copy_context().run(process.run, node)
            print(server.run_id, node.task_id, repr(process.facts.error))
        for each in list(server.instances.values()):
            for task_id in json.loads(each.xcoms.get("skipmixin_key", "{}")).get("skipped", ()):
                server.of(task_id)[0].state = "skipped"
        server.state = "success"
        return self

    def again(self, server, define, task_id):
        """Clear one task of an earlier run."""
        self.server = server
        with DAG(DAG_ID, auto_register=False) as dag:
            define()
        server.clear(server.of(task_id), keep_state=False)
        process = Process(server, None, server.of(task_id)[0], Step(), Try(), [], None)
        contextvars.copy_context().run(process.run, dag.get_task(task_id))
        return self

    def stored(self, task_id, key="return_value"):
        return json.loads(self.server.of(task_id)[0].xcoms[key])

    @property
    def report(self):
        report = self.stored("work", "taskiter.report")
        assert report["state"] == "success", report
        return report
