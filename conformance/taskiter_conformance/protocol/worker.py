"""
A worker with Airflow imported, which forks a supervisor for each job folder named on its standard input.

The supervisor runs ``execute_workload``, as a containerized executor's does, and leaves marks in the folder.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

import psutil

from taskiter_conformance.protocol.probe import FOLDER_VARIABLE, leave_mark

_WARM = (
    "airflow.dag_processing.dagbag",
    "airflow.providers.standard.decorators.python",
    "airflow.providers.standard.operators.bash",
    "airflow.sdk.execution_time.supervisor",
    "airflow.sdk.execution_time.task_runner",
)


def import_what_tasks_need() -> None:
    from airflow.providers_manager import ProvidersManager

    for name in _WARM:
        importlib.import_module(name)
    ProvidersManager().initialize_providers_configuration()


def supervise(folder: Path, execute: Any, workloads: Any) -> None:
    order = json.loads((folder / "order").read_text())
    os.environ[FOLDER_VARIABLE] = str(folder)
    os.environ["AIRFLOW__CORE__EXECUTION_API_SERVER_URL"] = f"{order['api_url']}/execution/"
    with open(os.devnull) as nothing, (folder / "output").open("a") as output:
        os.dup2(nothing.fileno(), 0)
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    leave_mark(folder, "supervisor", str(os.getpid()))
    error = None
    try:
        execute(workloads.validate_json(order["workload"]))
    except BaseException as raised:
        traceback.print_exc()
        error = f"{type(raised).__name__}: {raised}"
    threads = [thread.name for thread in threading.enumerate() if thread.name.startswith("taskiter")]
    connections = len(psutil.Process().net_connections("tcp"))
    leave_mark(folder, "ended", json.dumps({"error": error, "threads": threads, "connections": connections}))


def main() -> None:
    gc.disable()
    from airflow.executors import workloads
    from airflow.sdk.execution_time.execute_workload import execute_workload
    from pydantic import TypeAdapter

    import_what_tasks_need()
    decoder: Any = TypeAdapter(workloads.All)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if os.fork() == 0:
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                supervise(Path(line.rstrip("\n")), execute_workload, decoder)
            finally:
                os._exit(0)


if __name__ == "__main__":
    main()
