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
