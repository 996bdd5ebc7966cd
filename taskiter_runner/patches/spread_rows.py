"""The rows of the patch table behind `.spread()`."""

from taskiter_runner.patches.patch import Patch
from taskiter_runner.sdk import features

_OURS = "taskiter_runner.patches"

SPREADING = (
    *(
        Patch(
            f"{owner}-spread",
            f"{target}.spread",
            f"{_OURS}.defining:spread_method",
            "Have `across` task instances iterate a share each. Call iterate() or iterate_kwargs() on the result.",
            kind="add",
            versions=None,
            needed_for=features.SPREADING,
        )
        for owner, target in (
            ("partial", "airflow.sdk.definitions.mappedoperator:OperatorPartial"),
            ("decorator", "airflow.sdk.bases.decorator:_TaskDecorator"),
        )
    ),
    Patch(
        "spread-edges",
        "airflow.sdk.definitions._internal.node:DAGNode._set_relatives",
        f"{_OURS}.spreading:set_relatives",
        "What comes before a spread task must come before its shares.",
        "self task_or_task_list",
        needed_for=features.SPREADING,
    ),
    Patch(
        "spread-branches",
        "airflow.sdk.bases.skipmixin:SkipMixin.skip_all_except",
        f"{_OURS}.spreading:follow_branch",
        "A branch that chooses a spread task by its id would skip its shares.",
        "self ti branch_task_ids",
        needed_for=features.SPREADING,
    ),
)
