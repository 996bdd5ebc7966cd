"""``airflow scheduler``, whose workers note which supervisors are running, and can hand tasks to another Python."""

import gc
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# What every task would otherwise import for itself, after the fork.
PRELOADED = (
    "airflow.dag_processing.dagbag",
    "airflow.providers.standard.decorators.python",
    "airflow.sdk.execution_time.supervisor",
    "airflow.sdk.execution_time.task_runner",
    "airflow.sdk.serde",
    "jinja2.sandbox",
    "taskiter_runner.define.api",
    "taskiter_runner.task.iteration",
)


def observe_workers(notes: Path, worker_python: str) -> None:
    from airflow.executors.base_executor import BaseExecutor

    run_here = BaseExecutor.run_workload

    def run_workload(workload: Any, **options: Any) -> int:
        note = notes / "supervisors" / workload.display_name
        try:
            if worker_python == sys.executable:
                note.write_text(str(os.getpid()))
                return run_here(workload, **options)
            module = "airflow.sdk.execution_time.execute_workload"
            supervisor = subprocess.Popen([worker_python, "-m", module, "--json-string", workload.model_dump_json()])
            note.write_text(str(supervisor.pid))
            if supervisor.wait():
                raise RuntimeError(f"the supervisor ended with {supervisor.returncode}")
            return 0
        finally:
            note.unlink(missing_ok=True)
            (notes / "news").touch()

    BaseExecutor.run_workload = staticmethod(run_workload)  # type: ignore[method-assign]


def wake_on(news: Path) -> None:
    """End the scheduler's idle sleep soon after something has happened, so that it can be both quick and quiet."""
    from airflow.jobs import scheduler_job_runner

    def sleep(seconds: float) -> None:
        until = time.time() + seconds
        time.sleep(0.1)
        while time.time() < until and time.time() - news.stat().st_mtime > 0.35:
            time.sleep(0.05)

    scheduler_job_runner.time = SimpleNamespace(**{**vars(time), "sleep": sleep})  # type: ignore[assignment]


def spare_resumed_tasks() -> None:
    """Airflow fails a deferred or rescheduled task that is queued again before it hears of the first worker's exit."""
    from airflow import settings
    from airflow.executors.base_executor import BaseExecutor
    from airflow.models.taskreschedule import TaskReschedule
    from sqlalchemy import select

    is_with_executor = BaseExecutor.has_task

    def has_task(executor: Any, ti: Any) -> bool:
        # The scheduler's own. The task instance has none once the failure of an earlier one has closed that.
        session: Any = settings.get_session()()
        reschedules = select(TaskReschedule.id).where(TaskReschedule.ti_id == ti.id)
        return bool(is_with_executor(executor, ti) or ti.next_method or session.scalar(reschedules))

    BaseExecutor.has_task = has_task  # type: ignore[method-assign, assignment]


def main() -> None:
    gc.disable()  # Start-up makes millions of objects that all stay.
    from airflow.__main__ import main as airflow

    notes = Path(os.environ["STACK_NOTES"])
    observe_workers(notes, os.environ["STACK_WORKER_PYTHON"])
    spare_resumed_tasks()
    if os.environ["STACK_TUNED"]:
        wake_on(notes / "news")
        for module in PRELOADED:
            if importlib.util.find_spec(module.partition(".")[0]):  # A scheduler need not have this package.
                importlib.import_module(module)
        gc.freeze()
    gc.enable()
    airflow()


if __name__ == "__main__":
    main()
