"""The rows of the patch table that check the private names of Airflow which the package uses without wrapping them."""

from taskiter_runner.patches.patch import Patch
from taskiter_runner.sdk import features
from taskiter_runner.sdk.features import ITERATION, SUPPORTED_VERSIONS, Feature

_BASES = "airflow.sdk.bases"
_OPERATOR = f"{_BASES}.operator:BaseOperator"
_XCOM = f"{_BASES}.xcom:BaseXCom"
_INTERNAL = "airflow.sdk.definitions._internal"
_MAPPED = "airflow.sdk.definitions.mappedoperator:MappedOperator"
_MODELS = "airflow.sdk.api.datamodels._generated"
_COMMS = "airflow.sdk.execution_time.comms"
_LAZY = "airflow.sdk.execution_time.lazy_sequence:LazyXComSequence"
_RUNNER = "airflow.sdk.execution_time.task_runner"
_SUPERVISOR = "airflow.sdk.execution_time.supervisor"
_SDK = "taskiter_runner.sdk"


def _used_by(
    ours: str, *targets: str, needed_for: Feature, versions: tuple[str, ...] = SUPPORTED_VERSIONS
) -> list[Patch]:
    """:param targets: Each may be followed by the target's leading parameters."""
    return [
        Patch(
            f"uses-{target.partition(':')[2]}",
            target,
            ours,
            "Used, not changed.",
            parameters,
            "use",
            versions,
            needed_for=needed_for,
        )
        for target, _, parameters in (each.partition(" ") for each in targets)
    ]


_OF_THE_RUNNER = (
    *_used_by(
        f"{_SDK}.constructor",
        f"{_OPERATOR}._BaseOperator__from_mapped",
        f"{_OPERATOR}._BaseOperator__init_kwargs",
        f"{_OPERATOR}._validate_start_from_trigger_kwargs",
        f"{_BASES}.decorator:DecoratedOperator._hook_apply_defaults",
        needed_for=features.QUICK_OPERATORS,
    ),
    *_used_by(
        f"{_SDK}.execution",
        f"{_RUNNER}:_run_task_state_change_callbacks task kind context log",
        needed_for=features.CALLBACKS,
    ),
    *_used_by(
        f"{_SDK}.execution",
        f"{_RUNNER}:_build_asset_profiles lineage_objects",
        f"{_RUNNER}:_serialize_outlet_events events",
        f"{_BASES}.decorator:DecoratedOperator._handle_output self return_value",
        needed_for=features.ASSET_EVENTS,
    ),
    *_used_by(
        f"{_SDK}.other_runs",
        *(f"{_COMMS}:{name}" for name in ("GetVariableKeys", "GetVariable", "PutVariable", "DeleteVariable")),
        needed_for=features.INCREMENTAL,
    ),
    *_used_by(f"{_SDK}.forked", "airflow.sdk._shared.secrets_masker:_secrets_masker", needed_for=features.PROCESSES),
    *_used_by(
        f"{_SDK}.in_memory",
        *(f"{_MODELS}:{name}" for name in ("DagRun", "DagRunState", "DagRunType", "TaskInstance", "TIRunContext")),
        needed_for=features.UNIT_TESTS,
    ),
    *_used_by(
        f"{_SDK}.groups",
        f"{_BASES}.decorator:ExpandableFactory._validate_arg_names self func kwargs",
        "airflow.sdk.definitions.decorators.task_group:_TaskGroupFactory._task_group_created",
        f"{_INTERNAL}.mixins:DependencyMixin",
        f"{_OPERATOR}._dag",
        needed_for=features.GROUPS,
    ),
    *_used_by(f"{_SDK}.instance", f"{_RUNNER}:RuntimeTaskInstance._ti_context_from_server", needed_for=ITERATION),
    *_used_by(
        f"{_SDK}.node", f"{_OPERATOR}._post_execute_hook", f"{_OPERATOR}._pre_execute_hook", needed_for=ITERATION
    ),
    *_used_by(
        f"{_SDK}.node",
        f"{_OPERATOR}._logger_name",
        f"{_OPERATOR}._task_display_name",
        f"{_MAPPED}._task_module",
        needed_for=features.NAMES,
    ),
    *_used_by(
        f"{_SDK}.pattern",
        f"{_MAPPED}.unmap self resolve",
        f"{_INTERNAL}.templater:Templater._do_render_template_fields "
        "self parent template_fields context jinja_env seen_oids",
        needed_for=ITERATION,
    ),
    *_used_by(
        f"{_SDK}.pattern",
        f"{_INTERNAL}.templater:Templater._render self template context",
        needed_for=features.QUICK_RENDERING,
    ),
    *_used_by(
        f"{_SDK}.unmapping",
        f"{_MAPPED}._get_unmap_kwargs self mapped_kwargs strict",
        f"{_OPERATOR}._on_failure_fail_dagrun",
        needed_for=features.QUICK_OPERATORS,
    ),
    *_used_by(
        f"{_SDK}.pods",
        "airflow.providers.cncf.kubernetes.operators.pod:KubernetesPodOperator._get_ti_pod_labels",
        needed_for=features.PODS,
    ),
    *_used_by(
        f"{_SDK}.shares",
        f"{_INTERNAL}.expandinput:DictOfListsExpandInput",
        f"{_INTERNAL}.node:validate_key",
        f"{_INTERNAL}.setup_teardown:SetupTeardownContext.update_context_map cls task",
        needed_for=features.SPREADING,
    ),
    *_used_by(
        f"{_SDK}.xcom_args", f"{_INTERNAL}.mixins:ResolveMixin", f"{_INTERNAL}.types:is_arg_set", needed_for=ITERATION
    ),
    *_used_by(f"{_SDK}.xcoms", f"{_LAZY}._ti", f"{_LAZY}._xcom_arg", needed_for=features.MAPPED_VALUES),
    *_used_by(f"{_SDK}.xcoms", f"{_LAZY}._previous_iteration", needed_for=features.MAPPED_VALUES, versions=("3.4",)),
    *_used_by(
        f"{_SDK}.xcoms",
        f"{_XCOM}._store cls coordinate map_index key value",
        f"{_XCOM}._load cls result",
        f"{_BASES}.xcom:_own_coordinate ti",
        needed_for=features.XCOM_BACKENDS,
        versions=("3.4",),
    ),
    Patch(
        "state-backend-wiped-late",
        "airflow.sdk.execution_time.context:TaskStateStoreAccessor._clear_backend_only",
        f"{_SDK}.state",
        "An iterated task's own accessor wipes a worker's backend only once the success is stored.",
        "self",
        kind="change",
        versions=("3.3", "3.4.0"),
        needed_for=features.LATE_WIPE,
    ),
    Patch(
        "serde-result",
        "airflow.sdk.serde:_serializers",
        f"{_SDK}.xcoms",
        "A process that has read or made a result adds a serializer for it, so that a task can return one.",
        kind="change",
        needed_for=ITERATION,
    ),
)

_OF_THE_CHANNEL = (
    *_used_by(
        "taskiter_comms.adapter",
        f"{_COMMS}:CommsDecoder._from_frame self frame",
        f"{_COMMS}:CommsDecoder._make_frame self msg",
        f"{_COMMS}:CommsDecoder._thread_lock",
        needed_for=ITERATION,
    ),
    Patch(
        "channel-takeover",
        f"{_COMMS}:CommsDecoder.send",
        "taskiter_comms.adapter",
        "A task that switches the channel on gives its comms object a subclass, with another send and asend.",
        "self msg",
        kind="change",
        needed_for=features.ITERATION,
    ),
    Patch(
        "channel-under-dag-test",
        f"{_SUPERVISOR}:InProcessTestSupervisor._handle_request",
        "taskiter_comms.in_process",
        "Under dag.test(), an iterated task gives its supervisor a subclass that replies on a socket.",
        "self msg",
        kind="change",
        needed_for=features.DAG_TEST,
    ),
)

_OF_THE_SUPERVISOR = _used_by(
    "taskiter_supervisor.session",
    f"{_COMMS}:_RequestFrame",
    f"{_SUPERVISOR}:WatchedSubprocess._open_sockets",
    "airflow.sdk.api.client:Client._transport",
    needed_for=features.CONCURRENT_SUPERVISOR,
)

PRIVATE_NAMES = (*_OF_THE_RUNNER, *_OF_THE_CHANNEL, *_OF_THE_SUPERVISOR)
