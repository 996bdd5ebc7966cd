"""The rows of the patch table that define an iterated task."""

from taskiter_runner.patches.patch import Patch
from taskiter_runner.sdk import features

_PARTIAL = "airflow.sdk.definitions.mappedoperator:OperatorPartial"
_DECORATOR = "airflow.sdk.bases.decorator:_TaskDecorator"
_OURS = "taskiter_runner.patches"

_METHODS = {
    "iterate": (
        "iterate_method",
        "Run this task over the cross product of the inputs, inside one task instance.",
        features.ITERATION,
    ),
    "stream": ("iterate_method", "Another name for iterate().", features.STREAM),
    "iterate_kwargs": (
        "iterate_kwargs_method",
        "Run this task once per mapping, inside one task instance.",
        features.ITERATE_KWARGS,
    ),
}

# On an unsupported Airflow these alone are applied, so that .iterate() can say what it needs.
DEFINING = (
    *(
        Patch(
            f"{owner}-{method}",
            f"{target}.{method}",
            f"{_OURS}.defining:{ours}",
            reason,
            kind="add",
            versions=None,
            needed_for=feature,
        )
        for owner, target in (("partial", _PARTIAL), ("decorator", _DECORATOR))
        for method, (ours, reason, feature) in _METHODS.items()
    ),
    Patch(
        "partial-options",
        "airflow.sdk.bases.operator:_PartialDescriptor.__get__",
        f"{_OURS}.defining:accept_options",
        "partial() would refuse task_concurrency and item_policy.",
        "self obj cls",
        versions=None,
        needed_for=features.CLASSIC_OPERATORS,
    ),
    Patch(
        "decorator-options",
        f"{_DECORATOR}.__attrs_post_init__",
        f"{_OURS}.defining:accept_template",
        "A task decorator would refuse a task_concurrency that is a template.",
        "self",
        needed_for=features.TEMPLATED_CONCURRENCY,
    ),
    Patch(
        "mapped-registration",
        "airflow.sdk.definitions.mappedoperator:MappedOperator.__attrs_post_init__",
        f"{_OURS}.defining:register_mapped",
        "Keeps an iterated task's pattern out of the Dag, and refuses its options on .expand().",
        "self",
        versions=None,
        needed_for=features.ITERATION,
    ),
)

_GROUP = "airflow.sdk.definitions.decorators.task_group:_TaskGroupFactory"
GROUPS = (
    *(
        Patch(
            f"group-{method}",
            f"{_GROUP}.{method}",
            f"{_OURS}.defining:{ours}",
            f"As a task's {method}(), with the group's tasks as the steps of one task instance.",
            kind="add",
            needed_for=features.GROUPS,
        )
        for method, (ours, *_) in {**_METHODS, "spread": ("spread_method",)}.items()
    ),
    Patch(
        "group-options",
        f"{_GROUP}.__init__",
        f"{_OURS}.defining:accept_group_options",
        "@task_group would refuse task_concurrency and item_policy.",
        "self function tg_kwargs",
        needed_for=features.GROUPS,
    ),
    Patch(
        "group-options-unused",
        f"{_GROUP}._create_task_group",
        f"{_OURS}.defining:refuse_group_options",
        "Says why a group that does not iterate can't have them.",
        "self tg_factory",
        needed_for=features.GROUPS,
    ),
    *(
        Patch(name, target, "taskiter_runner.sdk.groups", reason, kind="change", needed_for=features.GROUPS)
        for name, target, reason in (
            (
                "steps-constructed",
                "airflow.sdk.bases.operator:BaseOperatorMeta",
                "While a group's function runs, notes the arguments of its operators, and takes our options off them.",
            ),
            (
                "step-outputs",
                "airflow.sdk.definitions.xcom_arg:PlainXComArg.__init__",
                "Meanwhile, notes the references to their outputs, which afterwards refer to the group.",
            ),
            (
                "steps-outside-setups",
                "airflow.sdk.definitions._internal.setup_teardown:SetupTeardownContext.context_map",
                "Afterwards, has a setup and a teardown around the group forget its steps.",
            ),
        )
    ),
)
