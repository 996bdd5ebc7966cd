"""The rows of the patch table through which any task passes on a result that it was given."""

from taskiter_runner.patches.patch import Patch

PASSING = tuple(
    Patch(
        f"{name.replace('_', '-')}-copies-results",
        f"airflow.sdk.execution_time.task_runner:_{name}",
        f"taskiter_runner.patches.reading:{name}",
        "A result inside a pushed value gets pages of the pushing task's own, and not one large XCom.",
        "ti key value",
    )
    for name in ("xcom_push", "axcom_push")
)
