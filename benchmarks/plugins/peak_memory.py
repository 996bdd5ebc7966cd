"""Notes the peak resident memory of each task process that succeeds, as the kernel counts it."""

import os
import resource
import sys
from pathlib import Path

from airflow.listeners import hookimpl
from airflow.plugins_manager import AirflowPlugin


class Listener:
    @hookimpl
    def on_task_instance_success(self, task_instance):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        Path(os.environ["STACK_NOTES"], f"peak-{task_instance.id}").write_text(str(peak))


class PeakMemory(AirflowPlugin):
    name = "peak_memory"
    listeners = (Listener(),)
