"""The rows of the patch table through which any task reads a result or a mapped upstream."""

from taskiter_runner.patches.patch import Patch
from taskiter_runner.sdk import features

_LAZY = "airflow.sdk.execution_time.lazy_sequence:LazyXComSequence"
_XCOM = "airflow.sdk.bases.xcom:BaseXCom"
_OURS = "taskiter_runner.patches"

READING = (
    *(
        Patch(
            f"xcom-{name.replace('_', '-')}",
            f"{_XCOM}.{name}",
            f"{_OURS}.reading:{name}",
            "Turns a result's handle into an XComIterable.",
            "cls key dag_id task_id run_id",
            needed_for=features.ITERATION,
        )
        for name in ("get_one", "get_all", "aget_one", "aget_all")
    ),
    Patch(
        "serde-allow-result",
        "airflow.sdk.serde:_match",
        f"{_OURS}.reading:allow_result_class",
        "Lets a returned XComIterable or ItemRecord be read back.",
        "classname",
        needed_for=features.PASSING_ON,
    ),
    Patch(
        "zip-without-gaps",
        "airflow.sdk.definitions.xcom_arg:ZipXComArg.resolve",
        f"{_OURS}.reading:resolve_zip",
        "zip() over a result with gaps would pair the wrong rows.",
        "self context",
        needed_for=features.ITERATION,
    ),
    Patch(
        "lazy-chunk-size",
        f"{_LAZY}.__init__",
        f"{_OURS}.chunking:init",
        "Adds the chunk_size argument.",
        "self",
        needed_for=features.ASYNC_SEQUENCES,
    ),
    Patch(
        "lazy-chunks",
        f"{_LAZY}.__getitem__",
        f"{_OURS}.chunking:getitem",
        "Reads in chunks.",
        "self key",
        needed_for=features.MAPPED_VALUES,
    ),
    Patch(
        "lazy-aget",
        f"{_LAZY}.aget",
        f"{_OURS}.chunking:aget",
        "Return the value at an index.",
        kind="add",
        needed_for=features.ASYNC_SEQUENCES,
    ),
    Patch(
        "lazy-aiter",
        f"{_LAZY}.__aiter__",
        f"{_OURS}.chunking:aiterate",
        "Yield the values.",
        kind="add",
        needed_for=features.ASYNC_SEQUENCES,
    ),
    Patch(
        "uses-get_enclosing_loop",
        "airflow.sdk.definitions._internal.loop:get_enclosing_loop",
        "taskiter_runner.sdk.upstreams",
        "Called, not changed.",
        "operator",
        kind="use",
        versions=("3.4",),
        needed_for=features.ITERATION,
    ),
    *(
        Patch(
            f"{name}-reads-one",
            f"airflow.sdk.definitions._internal.expandinput:{owner}.resolve",
            f"{_OURS}.chunking:resolve_one",
            "A mapped task instance needs one value, not a chunk.",
            "self context",
            needed_for=features.SINGLE_READS,
        )
        for name, owner in (("expand", "DictOfListsExpandInput"), ("expand-kwargs", "ListOfDictsExpandInput"))
    ),
)
