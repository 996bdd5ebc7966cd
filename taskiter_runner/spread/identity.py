"""Digests by which the collector knows that every share ran over the input that is there now."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from airflow.sdk import XComArg
from airflow.sdk.exceptions import XComNotFound

from taskiter_runner.fingerprint import Canon
from taskiter_runner.inputs.items import Product
from taskiter_runner.inputs.upstreams import resolve
from taskiter_runner.patches.chunking import chunks_of
from taskiter_runner.results.format import to_stored
from taskiter_runner.results.iterable import XComIterable, handle_of
from taskiter_runner.sdk.xcom_args import LAZY_SEQUENCES, Reference

if TYPE_CHECKING:
    from taskiter_runner.job import Job


class Identity(msgspec.Struct, frozen=True):
    input: str
    """Literal items, every upstream value that the task takes, and the revision. Shares must agree on it."""
    arguments: str
    """Literal partial arguments and params. They may differ, as some Dag files compute them from the clock."""


def of(job: Job) -> Identity:
    """It runs no ``.map()`` callable and reads no page of a result, so every share can afford it."""
    recipe, canon = job.recipe, Canon("ignored", lenient=True, on_read=job.stop.check)
    given = recipe.inputs.value if isinstance(recipe.inputs, Product) else {"": recipe.inputs.value}
    literals = [(name, _literal(value, job.context)) for name, value in given.items()]
    sources = {(task.task_id, key): XComArg(task, key) for task, key in XComArg.iter_xcom_references(job.node.taken)}
    upstreams = {address: _upstream(source, job, canon) for address, source in sources.items()}
    arguments = [recipe.pattern.operator_arguments, recipe.pattern.function_arguments, dict(job.context["params"])]
    return Identity(canon.digest([literals, upstreams, job.policy.revision]), canon.digest(arguments))


def _literal(value: Any, context: Any) -> Any:
    if isinstance(value, Reference) and not isinstance(value, XComArg):
        value = value.resolve(context)
    return _in_order(value)


def _upstream(source: XComArg, job: Job, canon: Canon) -> Any:
    job.stop.check()
    try:
        value = resolve(source, job.context)
    except XComNotFound:
        return None
    if isinstance(value, XComIterable):
        value = to_stored(handle_of(value))  # It names the try that wrote the pages.
    elif isinstance(value, LAZY_SEQUENCES):
        value = [_stored(value, position, job, canon) for position in range(chunks_of(value).length())]
    return canon.digest(_in_order(value))


def _stored(mapped: Any, position: int, job: Job, canon: Canon) -> str:
    """Digest what the database holds, which for a large value is the XCom backend's reference."""
    job.stop.check()
    return canon.digest(chunks_of(mapped).stored(position))


def _in_order(value: Any) -> Any:
    return list(value.items()) if isinstance(value, Mapping) else value
