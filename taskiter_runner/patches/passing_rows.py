"""The rows of the patch table through which any task passes on a result that it was given."""

from taskiter_runner.patches.patch import Patch
from taskiter_runner.sdk import features

PASSING = tuple(
    Patch(
        f"{name.replace('_', '-')}-copies-results",
        f"airflow.sdk.execution_time.task_runner:_{name}",
        f"taskiter_runner.patches.reading:{name}",
        "A result inside a pushed value gets pages of the pushing task's own, and not one large XCom.",
        "ti key value mapped_length",
        needed_for=feature,
    )
    # An iterated task also calls the first, to push its own result with its length.
    for name, feature in (("xcom_push", features.ITERATION), ("axcom_push", features.PAGED_COPIES))
)
