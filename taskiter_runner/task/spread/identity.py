"""Digests by which the collector knows that every share ran over the present input, with the same arguments."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from airflow.sdk import XComArg
from airflow.sdk.exceptions import AirflowFailException, XComNotFound

from taskiter_runner.inputs.chunks import chunks_of
from taskiter_runner.inputs.fingerprinter import Fingerprinter
from taskiter_runner.inputs.items import Product, in_order
from taskiter_runner.inputs.upstreams import resolve
from taskiter_runner.items.fingerprints import named_parts
from taskiter_runner.items.parent import Parent
from taskiter_runner.sdk.masking import describe
from taskiter_runner.sdk.xcom_args import LAZY_SEQUENCES, Reference
from taskiter_runner.storage.basis import bounded
from taskiter_runner.storage.results.iterable import XComIterable, stored_form_of
from taskiter_runner.storage.results.summary import Identity


def of(parent: Parent) -> Identity:
    """It runs no ``.map()`` callable and reads no page of a result, so every share can afford it."""
    recipe, pattern = parent.recipe, parent.recipe.pattern
    canon = Fingerprinter("name", takes_clients=True, on_read=parent.stop.check)
    given = recipe.inputs.value if isinstance(recipe.inputs, Product) else {"": recipe.inputs.value}
    literals = [(name, _literal(value, parent.context)) for name, value in given.items()]
    sources = {(task.task_id, key): XComArg(task, key) for task, key in XComArg.iter_xcom_references(parent.node.taken)}
    upstreams = {address: _upstream(source, parent, canon) for address, source in sources.items()}
    arguments = [pattern.operator_arguments, pattern.function_arguments, dict(parent.context["params"])]
    of_items = Fingerprinter("item", takes_clients=True, on_read=parent.stop.check)
    with _comparing("its input", parent):
        whole = of_items.digest([literals, upstreams, parent.policy.revision])
    parts = {}
    with canon.remembering():
        for name, part in (named_parts([*arguments, pattern.defaults], parent.node) | _of_steps(parent)).items():
            with _comparing(name, parent):
                parts[name] = canon.digest(part)[:12]
    return Identity(whole, canon.digest(arguments), bounded(parts, "another argument or param"))


def layout(own: Identity, across: int) -> str:
    """Shares that have the same one have no item in common."""
    return f"{own.input[:12]}/{across}"


def _of_steps(parent: Parent) -> dict[str, Any]:
    group, parts = parent.recipe.group, dict[str, Any]()
    for step, recipe in zip(group.steps, parent.recipe.of_steps, strict=True) if group else ():
        own = [recipe.pattern.operator_arguments, recipe.pattern.function_arguments, recipe.pattern.defaults]
        place = [sorted(step.node.upstream_task_ids), recipe.inputs.value, recipe.policy.revision]
        parts[f"the step {step.name}"] = [own, place, step.node.params.dump(), step is group.steps[group.result or 0]]  # type: ignore[union-attr]
    return parts | (
        {"a partial argument": Fingerprinter("name", lenient=True).digest(group.partial_arguments)} if group else {}
    )


@contextmanager
def _comparing(subject: str, parent: Parent) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AirflowFailException(
            f"{parent.name} can't be spread: {subject} can't be fingerprinted ({describe(error)}), so nothing would "
            "show that every share had the same. Pass plain data, and make the object in a @resource or in the task"
        ) from error


def _literal(value: Any, context: Any) -> Any:
    if isinstance(value, Reference) and not isinstance(value, XComArg):
        value = value.resolve(context)
    return in_order(value)


def _upstream(source: XComArg, parent: Parent, canon: Fingerprinter) -> Any:
    parent.stop.check()
    try:
        value = resolve(source, parent.context)
    except XComNotFound:
        return None
    if isinstance(value, XComIterable):
        value = stored_form_of(value)
    elif isinstance(value, LAZY_SEQUENCES):
        value = [_stored(value, position, parent, canon) for position in range(chunks_of(value).length())]
    with _comparing(f"the value of {source}", parent):
        return canon.digest(in_order(value))


def _stored(mapped: Any, position: int, parent: Parent, canon: Fingerprinter) -> str:
    """Digest what the database holds, which for a large value is the XCom backend's reference."""
    parent.stop.check()
    return canon.digest(chunks_of(mapped).stored(position))
