"""The patch table: every change that the package makes to Airflow. This module imports none of the code it names."""

from taskiter_runner.patches.hook_rows import HOOKS
from taskiter_runner.patches.iteration_rows import DEFINING, GROUPS
from taskiter_runner.patches.node_rows import LINEAGE, POLICIES, TEARDOWNS
from taskiter_runner.patches.operator_rows import OPERATORS
from taskiter_runner.patches.passing_rows import PASSING
from taskiter_runner.patches.patch import Patch
from taskiter_runner.patches.private_rows import PRIVATE_NAMES
from taskiter_runner.patches.reading_rows import READING
from taskiter_runner.patches.running_rows import LOOKUPS, RUNNING
from taskiter_runner.patches.spread_rows import SPREADING
from taskiter_runner.sdk import features

# -- Defining and running an iterated task

_ITERATION = (
    DEFINING + GROUPS + POLICIES + TEARDOWNS + LINEAGE + SPREADING + RUNNING + OPERATORS + LOOKUPS + READING + PASSING
)

# -- Every task

_STARTING = (
    Patch(
        "inherited-objects-frozen",
        "airflow.sdk.execution_time.task_runner:startup",
        "taskiter_runner.patches.starting:freeze_inherited_objects",
        "The package's imports would bring a full garbage collection into every short task.",
        needed_for=features.QUICK_START,
    ),
)

# -- The channel

_CHANNEL = (
    Patch(
        "channel-for-all",
        "airflow.sdk.execution_time.task_runner:startup",
        "taskiter_runner.patches.channel:switch_on_for_all",
        "With [taskiter] channel = all, switches the channel on in every task, after any change of user.",
        "msg",
        needed_for=features.CHANNEL_FOR_ALL,
    ),
    Patch(
        "virtualenv-socket",
        "airflow.providers.standard.operators.python:_execute_in_subprocess",
        "taskiter_comms.virtualenvs:give_socket",
        "A virtualenv child expects the channel as its stdin; once that is switched on, it gets a socket of its own.",
        "cmd cwd env",
        needed_for=features.VIRTUALENVS,
    ),
)

# -- The supervisor

_SUPERVISOR = (
    Patch(
        "supervisor-offer",
        "airflow.sdk.execution_time.supervisor:ActivitySubprocess.start",
        "taskiter_supervisor.hooks:offer",
        "Tells the task, through its environment, that this supervisor can serve requests concurrently.",
        "cls",
        needed_for=features.CONCURRENT_SUPERVISOR,
    ),
    Patch(
        "supervisor-requests",
        "airflow.sdk.execution_time.supervisor:ActivitySubprocess.handle_requests",
        "taskiter_supervisor.hooks:await_hello",
        "Once the task accepts the offer, serves its requests on worker threads, and answers undecodable ones.",
        "self log",
        needed_for=features.CONCURRENT_SUPERVISOR,
    ),
    Patch(
        "supervisor-exit",
        "airflow.sdk.execution_time.supervisor:ActivitySubprocess._service_subprocess",
        "taskiter_supervisor.hooks:service",
        "When such a task exits, finishes its writes, and does not wait on sockets that a grandchild holds.",
        "self max_wait_time",
        needed_for=features.CONCURRENT_SUPERVISOR,
    ),
    Patch(
        "supervisor-heartbeat",
        "airflow.sdk.api.client:TaskInstanceOperations.heartbeat",
        "taskiter_supervisor.hooks:heartbeat",
        "A slow heartbeat would hold up such a task's requests and logs; one that crossed its end would kill it.",
        "self id pid",
        needed_for=features.CONCURRENT_SUPERVISOR,
    ),
    Patch(
        "supervisor-cleanup",
        "airflow.sdk.execution_time.supervisor:ActivitySubprocess.wait",
        "taskiter_supervisor.hooks:wait",
        "Ends the worker threads and their connections before the supervisor forks its next task.",
        "self",
        needed_for=features.CONCURRENT_SUPERVISOR,
    ),
    Patch(
        "supervisor-overtime",
        "airflow.sdk.execution_time.supervisor:ActivitySubprocess._handle_process_overtime_if_needed",
        "taskiter_supervisor.hooks:overtime",
        "A task that has succeeded is not killed for as long as it is deleting task state, such as a large checkpoint.",
        "self",
        needed_for=features.LONG_CLEAN_UP,
    ),
)

# -- The last try's XComs

_CLEARING = (
    Patch(
        "report-skips-backend-purge",
        "airflow.sdk.bases.xcom:BaseXCom.delete",
        "taskiter_runner.patches.clearing:delete_xcom",
        "A retry deletes the last try's XComs, and a custom backend must not be asked to purge the report or records.",
        "cls key task_id dag_id run_id map_index",
        needed_for=features.XCOM_BACKENDS,
    ),
    Patch(
        "xcoms-spared",
        "airflow.sdk.execution_time.task_runner:run",
        "taskiter_runner.patches.clearing:spare_xcoms",
        "A try begins by removing the last one's XComs. A rerun needs their objects, and readers the signs of tries.",
        "ti context log",
        versions=("3.3",),
        needed_for=features.ITERATION,
    ),
)

PATCHES = _ITERATION + HOOKS + _STARTING + _CHANNEL + _SUPERVISOR + _CLEARING + PRIVATE_NAMES
