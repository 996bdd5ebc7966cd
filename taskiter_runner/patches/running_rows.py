"""The rows of the patch table that run an iterated task, and let its items share lookups."""

from taskiter_runner.patches.patch import Patch
from taskiter_runner.sdk import features

_RUNNER = "airflow.sdk.execution_time.task_runner"
_CONTEXT = "airflow.sdk.execution_time.context"
_OURS = "taskiter_runner.patches"

RUNNING = (
    Patch(
        "ti-export-context",
        f"{_RUNNER}:RuntimeTaskInstance.export_context_to_env",
        f"{_OURS}.running:export_context_to_env",
        "Put the AIRFLOW_CTX variables into this process's environment.",
        kind="add",
        needed_for=features.ITERATION,
    ),
    Patch(
        "ti-enforces-timeout",
        f"{_RUNNER}:RuntimeTaskInstance.enforces_execution_timeout",
        f"{_OURS}.running:enforces_execution_timeout",
        "Say whether running this task instance is bounded by execution_timeout.",
        kind="add",
        needed_for=features.ITERATION,
    ),
    Patch(
        "current-context",
        "airflow.sdk.definitions._internal.contextmanager:_get_current_context",
        f"{_OURS}.running:current_context",
        "The stock current context is one per process; each indexed task needs its own.",
        needed_for=features.ITERATION,
    ),
    Patch(
        "execute-task",
        f"{_RUNNER}:_execute_task",
        f"{_OURS}.running:execute_task",
        "An iterated task takes the same path as its items, which asks the task instance.",
        "context ti log",
        needed_for=features.ITERATION,
    ),
    Patch(
        "push-result",
        f"{_RUNNER}:_push_xcom_if_needed",
        f"{_OURS}.running:push_result",
        "An iterated task has stored its result by the time it returns.",
        "result ti log",
        needed_for=features.EXPANDING,
    ),
    Patch(
        "report-success",
        f"{_RUNNER}:_handle_current_task_success",
        f"{_OURS}.running:report_success",
        "Refuses success after a late kill, and carries the items' asset events.",
        "context ti",
        needed_for=features.ITERATION,
    ),
    Patch(
        "base-constructor",
        "airflow.sdk.bases.operator:BaseOperator.__init__",
        "taskiter_runner.sdk.constructor",
        "Wrapped only once a process iterates, so that items with the same base arguments share one run of it.",
        "self task_id",
        kind="change",
        needed_for=features.QUICK_OPERATORS,
    ),
)

LOOKUPS = (
    *(
        Patch(
            f"shared{name.replace('_', '-')}",
            f"{_CONTEXT}:{name}",
            f"{_OURS}.lookups:{ours}",
            reason,
            first,
            needed_for=features.SHARED_LOOKUPS,
        )
        for name, ours, first, reason in (
            ("_get_connection", "get_connection", "conn_id", "Items share a lookup."),
            ("_async_get_connection", "aget_connection", "conn_id", "Items share a lookup."),
            ("_get_variable", "get_variable", "key deserialize_json", "Items share a lookup."),
            ("_set_variable", "change_variable", "key", "A write ends the sharing."),
            ("_delete_variable", "change_variable", "key", "A write ends the sharing."),
        )
    ),
    *(
        Patch(
            f"shared{name.replace('_', '-')}",
            f"{_CONTEXT}:{name}",
            f"{_OURS}.lookups:{ours}",
            reason,
            first,
            versions=("3.4",),
            needed_for=features.SHARED_LOOKUPS,
        )
        for name, ours, first, reason in (
            ("_async_get_variable", "aget_variable", "key deserialize_json", "Items share a lookup."),
            ("_async_set_variable", "achange_variable", "key", "A write ends the sharing."),
            ("_async_delete_variable", "achange_variable", "key", "A write ends the sharing."),
        )
    ),
    *(
        Patch(
            f"{name.replace('_', '-')}-once",
            f"airflow.sdk.log:{name}",
            f"{_OURS}.lookups:{name}",
            "Masking a secret is a request, and hooks repeat it for every item.",
            "secret name",
            needed_for=features.SHARED_MASKING,
        )
        for name in ("mask_secret", "amask_secret")
    ),
    Patch(
        "uses-_preset_connections",
        f"{_CONTEXT}:_preset_connections",
        f"{_OURS}.lookups",
        "Called, not changed.",
        kind="use",
        needed_for=features.SHARED_LOOKUPS,
    ),
    Patch(
        "add-mask-in-turn",
        "airflow.sdk._shared.secrets_masker.secrets_masker:SecretsMasker.add_mask",
        f"{_OURS}.lookups:add_mask",
        "Secrets that threads add together can be left unmasked.",
        "self secret name",
        needed_for=features.ITERATION,
    ),
)
