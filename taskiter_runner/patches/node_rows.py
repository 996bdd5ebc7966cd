"""The rows of the patch table through which an iterated task answers for the operator that it wraps."""

from taskiter_runner.patches.patch import Patch
from taskiter_runner.sdk import features

_OPENLINEAGE = "airflow.providers.openlineage"
_OURS = "taskiter_runner.patches"

POLICIES = tuple(
    Patch(
        f"{subject}-policy",
        f"airflow.settings:{subject}_policy",
        f"{_OURS}.defining:{subject}_policy",
        "While a cluster policy runs, an iterated task passes for an instance of its operator.",
        subject,
        needed_for=features.POLICIES,
    )
    for subject in ("dag", "task")
)

TEARDOWNS = (
    Patch(
        "teardown-after-failure",
        "airflow.sdk.definitions.dag:DAG.validate_setup_teardown",
        f"{_OURS}.teardowns:validate",
        "The teardown of an iterated setup starts even if that has failed, as some items may have succeeded.",
        "self",
        needed_for=features.TEARDOWNS,
    ),
    Patch(
        "teardown-without-setup",
        "airflow.sdk.execution_time.task_runner:_prepare",
        f"{_OURS}.teardowns:prepare",
        "It goes no further if none has.",
        "ti log context",
        needed_for=features.TEARDOWNS,
    ),
)

LINEAGE = (
    Patch(
        "lineage-extractor",
        f"{_OPENLINEAGE}.extractors.manager:ExtractorManager.get_extractor_class",
        f"{_OURS}.lineage:extractor_class",
        "An operator's own extractor is for the items; their task reports what it found.",
        "self task",
        needed_for=features.LINEAGE,
    ),
    Patch(
        "lineage-operator-class",
        f"{_OPENLINEAGE}.utils.utils:get_operator_class",
        f"{_OURS}.lineage:operator_class",
        "OpenLineage's events and options name an iterated task's operator, as they do a mapped task's.",
        "task",
        needed_for=features.LINEAGE,
    ),
    *(
        Patch(
            f"lineage-hook-{side}s",
            f"airflow.sdk.lineage:HookLineageCollector.add_{side}_asset",
            f"{_OURS}.lineage:add_asset",
            "What a hook reads or writes is also noted for its item, to outlive the process.",
            "self context",
            needed_for=features.LINEAGE,
        )
        for side in ("input", "output")
    ),
)
