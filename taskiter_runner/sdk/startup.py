"""Making the running task instance once more, in a process that has not parsed its Dag file."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from airflow.sdk.exceptions import AirflowRescheduleException
from airflow.sdk.execution_time import comms, task_runner
from airflow.sdk.execution_time.context import set_current_context


def details_of(ti: Any) -> comms.StartupDetails:
    """Return what the supervisor told the task's process when it started."""

    def field_from(source: Any, field: str) -> Any:
        model: Any = comms.StartupDetails.model_fields[field].annotation
        return model.model_construct(**{name: getattr(source, name, None) for name in model.model_fields})

    return comms.StartupDetails.model_construct(
        ti=field_from(ti, "ti"),
        dag_rel_path=ti.task.dag.relative_fileloc,
        bundle_info=field_from(ti.bundle_instance, "bundle_info"),
        start_date=ti.start_date,
        ti_context=ti._ti_context_from_server,
        sentry_integration=ti.sentry_integration,
    )


def prepare_interpreter() -> None:
    """Do for all workers what a task's process inherits from its supervisor."""
    from airflow.sdk.execution_time.supervisor import block_orm_access

    importlib.import_module("airflow.dag_processing.dagbag")
    block_orm_access()


@contextmanager
def parsed_again(details: comms.StartupDetails) -> Iterator[Any]:
    """Yield the context as ``execute`` would get it. Airflow hears nothing of this."""
    try:
        ti, context, _ = task_runner.startup(details)
    except (SystemExit, AirflowRescheduleException):
        raise LookupError(f"{details.dag_rel_path} failed to import or did not define the task") from None
    with set_current_context(context):
        context["task"] = ti.task = ti.task.prepare_for_execution()
        ti.render_templates(context=context, jinja_env=ti.task.dag.get_template_env())
        yield context
