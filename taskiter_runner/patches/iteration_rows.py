"""The rows of the patch table that define an iterated task, and that check the private names which it calls."""

from taskiter_runner.patches import features
from taskiter_runner.patches.patch import Patch

_PARTIAL = "airflow.sdk.definitions.mappedoperator:OperatorPartial"
_DECORATOR = "airflow.sdk.bases.decorator:_TaskDecorator"
_RUNNER = "airflow.sdk.execution_time.task_runner"
_CONTEXT = "airflow.sdk.execution_time.context"
_XCOM = "airflow.sdk.bases.xcom:BaseXCom"
_OURS = "taskiter_runner.patches"

_METHODS = {
    "iterate": ("iterate_method", "Run this task over the cross product of the inputs, inside one task instance."),
    "stream": ("iterate_method", "Another name for iterate()."),
    "iterate_kwargs": ("iterate_kwargs_method", "Run this task once per mapping, inside one task instance."),
}

# On an unsupported Airflow these alone are applied, so that .iterate() can say what it needs.
DEFINING = (
    *(
        Patch(f"{owner}-{method}", f"{target}.{method}", f"{_OURS}.defining:{ours}", reason, kind="add", versions=None)
        for owner, target in (("partial", _PARTIAL), ("decorator", _DECORATOR))
        for method, (ours, reason) in _METHODS.items()
    ),
    Patch(
        "partial-options",
        "airflow.sdk.bases.operator:_PartialDescriptor.__get__",
        f"{_OURS}.defining:accept_options",
        "partial() would refuse task_concurrency and item_policy.",
        "self obj cls",
        versions=None,
    ),
    Patch(
        "mapped-registration",
        "airflow.sdk.definitions.mappedoperator:MappedOperator.__attrs_post_init__",
        f"{_OURS}.defining:register_mapped",
        "Keeps an iterated task's pattern out of the Dag, and refuses its options on .expand().",
        "self",
        versions=None,
    ),
)

GROUPS = tuple(
    Patch(
        f"group-{method}",
        f"airflow.sdk.definitions.decorators.task_group:_TaskGroupFactory.{method}",
        f"{_OURS}.defining:refuse_group",
        "A task group can't iterate; this says what to write instead.",
        kind="add",
        needed_for=features.GROUP_ADVICE,
    )
    for method in (*_METHODS, "spread")
)

USES = tuple(
    Patch(
        f"uses-{target.rpartition(':')[2]}",
        target,
        f"taskiter_runner.sdk.{adapter}",
        "Called, not changed.",
        parameters,
        kind="use",
        versions=versions or ("3.3", "3.4"),
    )
    for adapter, target, parameters, versions in (
        ("xcoms", f"{_RUNNER}:_xcom_push", "ti key value mapped_length", None),
        ("xcoms", f"{_RUNNER}:_xcom_push_to_db", "ti key value", None),
        ("xcoms", f"{_XCOM}._store", "cls coordinate map_index key value", ("3.4",)),
        ("xcoms", f"{_XCOM}._load", "cls result", ("3.4",)),
        ("xcoms", "airflow.sdk.bases.xcom:_own_coordinate", "ti", ("3.4",)),
        ("xcoms", "airflow.sdk.serde:_serializers", "", None),
        ("forked", "airflow.sdk._shared.secrets_masker:_secrets_masker", "", None),
        ("state", f"{_CONTEXT}:_get_worker_state_store_backend", "", None),
        ("execution", f"{_RUNNER}:_run_task_state_change_callbacks", "task kind context log", None),
        ("execution", f"{_RUNNER}:_build_asset_profiles", "lineage_objects", None),
        ("execution", f"{_RUNNER}:_serialize_outlet_events", "events", None),
        ("pattern", "airflow.sdk.definitions.mappedoperator:MappedOperator.unmap", "self resolve", None),
        (
            "pattern",
            "airflow.sdk.definitions._internal.templater:Templater._do_render_template_fields",
            "self parent template_fields context jinja_env seen_oids",
            None,
        ),
    )
)
