"""Notes the peak resident memory and the CPU time of each task process that ends, as the kernel counts them."""

import os
import resource
import sys
from pathlib import Path

from airflow.listeners import hookimpl
from airflow.plugins_manager import AirflowPlugin


class Listener:
    @hookimpl
    def on_task_instance_success(self, task_instance):
        usage = resource.getrusage(resource.RUSAGE_SELF)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        Path(os.environ["STACK_NOTES"], f"peak-{task_instance.id}").write_text(str(peak))
        Path(os.environ["STACK_NOTES"], f"cpu-{task_instance.id}").write_text(str(usage.ru_utime + usage.ru_stime))

    @hookimpl
    def on_task_instance_failed(self, task_instance):
        self.on_task_instance_success(task_instance)


class PeakMemory(AirflowPlugin):
    name = "peak_memory"
    listeners = (Listener(),)
