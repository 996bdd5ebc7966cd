"""The rows of the patch table that define and run an iterated task and read its result."""

from taskiter_runner.patches.patch import Patch

_PARTIAL = "airflow.sdk.definitions.mappedoperator:OperatorPartial"
_DECORATOR = "airflow.sdk.bases.decorator:_TaskDecorator"
_RUNNER = "airflow.sdk.execution_time.task_runner"
_CONTEXT = "airflow.sdk.execution_time.context"
_LAZY = "airflow.sdk.execution_time.lazy_sequence:LazyXComSequence"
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

RUNNING = (
    Patch(
        "ti-export-context",
        f"{_RUNNER}:RuntimeTaskInstance.export_context_to_env",
        f"{_OURS}.running:export_context_to_env",
        "Put the AIRFLOW_CTX variables into this process's environment.",
        kind="add",
    ),
    Patch(
        "ti-enforces-timeout",
        f"{_RUNNER}:RuntimeTaskInstance.enforces_execution_timeout",
        f"{_OURS}.running:enforces_execution_timeout",
        "Say whether running this task instance is bounded by execution_timeout.",
        kind="add",
    ),
    Patch(
        "current-context",
        "airflow.sdk.definitions._internal.contextmanager:_get_current_context",
        f"{_OURS}.running:current_context",
        "The stock current context is one per process; each indexed task needs its own.",
    ),
    Patch(
        "push-result",
        f"{_RUNNER}:_push_xcom_if_needed",
        f"{_OURS}.running:push_result",
        "An iterated task has stored its result by the time it returns.",
        "result ti log",
    ),
    Patch(
        "report-success",
        f"{_RUNNER}:_handle_current_task_success",
        f"{_OURS}.running:report_success",
        "Refuses success after a late kill, and carries the items' asset events.",
        "context ti",
    ),
    Patch(
        "base-constructor",
        "airflow.sdk.bases.operator:BaseOperator.__init__",
        "taskiter_runner.sdk.constructor",
        "Wrapped only once a process iterates, so that items with the same base arguments share one run of it.",
        "self task_id",
        kind="use",
    ),
)

LOOKUPS = (
    *(
        Patch(f"shared{name.replace('_', '-')}", f"{_CONTEXT}:{name}", f"{_OURS}.lookups:{ours}", reason, first)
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
        )
        for name in ("mask_secret", "amask_secret")
    ),
    Patch(
        "add-mask-in-turn",
        "airflow.sdk._shared.secrets_masker.secrets_masker:SecretsMasker.add_mask",
        f"{_OURS}.lookups:add_mask",
        "Secrets that threads add together can be left unmasked.",
        "self secret name",
    ),
)

READING = (
    *(
        Patch(
            f"xcom-{name.replace('_', '-')}",
            f"{_XCOM}.{name}",
            f"{_OURS}.reading:{name}",
            "Turns a result's handle into an XComIterable.",
            "cls key dag_id task_id run_id",
        )
        for name in ("get_one", "get_all", "aget_one", "aget_all")
    ),
    Patch(
        "serde-allow-result",
        "airflow.sdk.serde:_match",
        f"{_OURS}.reading:allow_result_class",
        "Lets a returned XComIterable be read back.",
        "classname",
    ),
    Patch(
        "zip-without-gaps",
        "airflow.sdk.definitions.xcom_arg:ZipXComArg.resolve",
        f"{_OURS}.reading:resolve_zip",
        "zip() over a result with gaps would pair the wrong rows.",
        "self context",
    ),
    Patch("lazy-chunk-size", f"{_LAZY}.__init__", f"{_OURS}.chunking:init", "Adds the chunk_size argument.", "self"),
    Patch("lazy-chunks", f"{_LAZY}.__getitem__", f"{_OURS}.chunking:getitem", "Reads in chunks.", "self key"),
    Patch("lazy-aget", f"{_LAZY}.aget", f"{_OURS}.chunking:aget", "Return the value at an index.", kind="add"),
    Patch("lazy-aiter", f"{_LAZY}.__aiter__", f"{_OURS}.chunking:aiterate", "Yield the values.", kind="add"),
    *(
        Patch(
            f"{name}-reads-one",
            f"airflow.sdk.definitions._internal.expandinput:{owner}.resolve",
            f"{_OURS}.chunking:resolve_one",
            "A mapped task instance needs one value, not a chunk.",
            "self context",
        )
        for name, owner in (("expand", "DictOfListsExpandInput"), ("expand-kwargs", "ListOfDictsExpandInput"))
    ),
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
