"""The rows of the patch table that the reuse of hooks needs."""

from taskiter_runner.patches.patch import Patch
from taskiter_runner.sdk import features

_OURS = "taskiter_runner.sdk.hooks"

HOOKS = (
    Patch(
        "hooks-reused",
        "airflow.sdk.bases.hook:BaseHook",
        _OURS,
        "Once a process iterates, a hook class that an item uses has the methods wrapped that set up its client.",
        kind="change",
        needed_for=features.HOOKS,
    ),
    *(
        Patch(
            f"uses-{target.partition(':')[2]}",
            target,
            _OURS,
            "Used, not changed.",
            "",
            "use",
            needed_for=features.HOOKS,
        )
        for target in (
            "airflow.sdk.bases.hook:BaseHook._log",
            "airflow.providers.common.sql.hooks.sql:DbApiHook._test_connection_sql",
        )
    ),
)
