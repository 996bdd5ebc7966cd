"""The patch table: every change that the package makes to Airflow. This module imports none of the code it names."""

from taskiter_runner.patches.patch import Patch

# -- Defining and running an iterated task

_ITERATION: tuple[Patch, ...] = ()

# -- The channel

_CHANNEL: tuple[Patch, ...] = ()

# -- The supervisor

_SUPERVISOR: tuple[Patch, ...] = ()

# -- The report

_REPORT = (
    Patch(
        "report-skips-backend-purge",
        "airflow.sdk.bases.xcom:BaseXCom.delete",
        "taskiter_runner.report.store:delete_xcom",
        "A retry deletes the last try's XComs, and a custom backend must not be asked to purge the report.",
        "cls key task_id dag_id run_id map_index",
    ),
)

PATCHES = _ITERATION + _CHANNEL + _SUPERVISOR + _REPORT
