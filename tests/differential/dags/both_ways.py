"""Defines each Dag twice, and records what the two have to agree on."""

import json
import os
from pathlib import Path

from airflow.sdk import DAG, task


class Form:
    """``over(target, x=...)`` is ``target.expand(x=...)`` in one Dag, and ``target.iterate(x=...)`` in the other."""

    def __init__(self, method):
        self.method = method

    def __call__(self, target, /, **inputs):
        return getattr(target, self.method)(**inputs)

    def rows(self, target, rows):
        return getattr(target, f"{self.method}_kwargs")(rows)


def both_ways(**options):
    def define(body):
        for method in ("expand", "iterate"):
            with DAG(f"{body.__name__}_{method}", **options) as dag:
                body(Form(method))
            body.__globals__[dag.dag_id] = dag

    return define


def note(*words):
    """Leave a line for the test, from any of a run's processes."""
    with Path(os.environ["AIRFLOW_HOME"], f"notes-{os.environ['AIRFLOW_CTX_DAG_RUN_ID']}").open("a") as file:
        file.write(json.dumps(words) + "\n")


def noting(event):
    return lambda context, *_: note(context["ti"].task_id, context["ti"].map_index, event)


CALLBACKS = {f"on_{event}_callback": noting(event) for event in ("execute", "success", "skipped", "retry", "failure")}


def collect(*tasks, **more):
    """Add a last task, whose result is each of these tasks' values by task id."""
    outputs = [getattr(each, "output", each) for each in tasks]

    @task(trigger_rule="all_done", multiple_outputs=False)
    def results(sequences):
        return {name: repr(list(values or ())) for name, values in sequences.items()}

    return results({**{output.operator.task_id: output for output in outputs}, **more})
