"""One process supervises iterated tasks one after another, as an executor's worker does, and counts what it holds."""

from __future__ import annotations

import json
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from taskiter_conformance.protocol.worker import import_what_tasks_need
from taskiter_conformance.stack import Stack, StackError

_DAG = """
from airflow.sdk import DAG, Variable, task


@task(task_concurrency=8)
def work(number):
    return Variable.get(f"missing_{number}", default=number)


with DAG("in_a_row"):
    work.iterate(number=list(range(8)))
"""


class Held(NamedTuple):
    threads: int
    descriptors: int


def held_after_each(stack: Stack, tasks: int) -> list[Held]:
    """Run this many iterated tasks in one worker, and return what the worker held after each."""
    stack.add({"in_a_row.py": _DAG})
    counts = stack.home / "in_a_row.json"
    worker = stack.spawn("in-a-row", sys.executable, "-P", "-m", __name__, counts, stdin=subprocess.PIPE, bufsize=0)
    assert worker.stdin
    with worker.stdin:
        for _ in range(tasks):
            run = stack.trigger("in_a_row", held=True)
            worker.stdin.write(f"{run.workload('work')}\n".encode())
            if run.wait_for("work", "success", "failed").states["work"] == "failed":
                raise StackError(run.explain())
    if worker.wait():
        raise StackError(f"the worker failed:\n{stack.output('in-a-row')[-4000:]}")
    return [Held(*pair) for pair in json.loads(counts.read_text())]


def _work(counts: Path) -> None:
    from airflow.executors import workloads
    from airflow.executors.base_executor import BaseExecutor
    from pydantic import TypeAdapter

    import_what_tasks_need()
    decoder: Any = TypeAdapter(workloads.All)
    process, held = psutil.Process(), []
    for line in sys.stdin:
        BaseExecutor.run_workload(decoder.validate_json(line))
        held.append((threading.active_count(), process.num_fds()))
    counts.write_text(json.dumps(held))


if __name__ == "__main__":
    _work(Path(sys.argv[1]))
