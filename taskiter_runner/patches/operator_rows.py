"""The rows of the patch table that particular operators and Dag shapes need."""

from taskiter_runner.patches.patch import Patch
from taskiter_runner.sdk import features

_INSTANCE = "airflow.sdk.execution_time.task_runner:RuntimeTaskInstance"
_OURS = "taskiter_runner.patches.as_if_mapped"

OPERATORS = (
    *(
        Patch(
            f"{name.replace('_', '-')}-by-index",
            f"{_INSTANCE}.{name}",
            f"{_OURS}:{name}",
            "map_indexes and a list of task ids select an iterated task's values as they do a mapped task's.",
            "self task_ids dag_id key include_prior_dates map_indexes default run_id",
            needed_for=features.ITERATION,
        )
        for name in ("xcom_pull", "axcom_pull")
    ),
    Patch(
        "output-is-a-sequence",
        "airflow.sdk.definitions.xcom_arg:PlainXComArg.resolve",
        f"{_OURS}:resolve",
        "An iterated task that left no result gives an empty one, and the passes of a loop give one together.",
        "self context",
        needed_for=features.ITERATION,
    ),
    Patch(
        "dag-dependencies",
        "airflow.serialization.serialized_objects:OperatorSerialization.detect_dependencies",
        f"{_OURS}:detect_dependencies",
        "Shows the Dags that an iterated TriggerDagRunOperator or ExternalTaskSensor is tied to.",
        "cls op",
        needed_for=features.DAG_DEPENDENCIES,
    ),
)
