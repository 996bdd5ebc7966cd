"""What counts as a step's input besides its shared arguments, in forms that have a fingerprint."""

from __future__ import annotations

import copy
import re
from contextlib import suppress
from typing import Any

from airflow.sdk import XComArg
from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
from jinja2 import TemplateNotFound

from taskiter_runner.core.graph import Node
from taskiter_runner.inputs.calls import GeneratorCall
from taskiter_runner.inputs.sources import Source
from taskiter_runner.inputs.step_values import Known, OfItem
from taskiter_runner.items import context_reads
from taskiter_runner.items.parent import Parent
from taskiter_runner.items.recipe import Step
from taskiter_runner.sdk.isolation import members
from taskiter_runner.sdk.pattern import Pattern
from taskiter_runner.sdk.xcom_args import Reference

_PULLED = re.compile(r"""xcom_pull\(\s*(?:task_ids\s*=\s*)?['"]?([^'",)]*)""")


def wiring_of(step: Step, node: Node, pattern: Pattern, taken: Any) -> Any:
    """Return what, besides its shared arguments, makes it the step that it is."""

    def described(leaf: Any) -> Any:
        return leaf.value if isinstance(leaf, Known) else (type(leaf).__name__, *vars(leaf).values())

    code = [getattr(each, "__qualname__", None) for each in (pattern.operator_class, pattern.function)]
    return code, node.parents, node.rule, step.field("do_xcom_push"), _described(taken, described)


def _described(value: Any, leaf: Any) -> Any:
    if isinstance(value, dict):
        return [(name, _described(each, leaf)) for name, each in value.items()]
    if isinstance(value, list | tuple):
        return [_described(each, leaf) for each in value]
    if isinstance(value, GeneratorCall):
        return value.of.name, value.callables if isinstance(value, Source) else ()
    if isinstance(value, OfItem | Known):
        return leaf(value)
    if isinstance(value, XComArg):
        inner = getattr(value, "args", None) or [getattr(value, "arg", None)]
        return type(value).__name__, _described(inner, leaf), getattr(value, "callables", ())
    return value


def rendered_for_no_item(template: str, step: Parent) -> str:
    """A kept step is not rendered again, as its values may be gone. This shows if a variable or a file has changed."""
    operator = copy.copy(step.node)
    vars(operator)["template_ext"] = step.recipe.pattern.mapped.template_ext
    try:
        return str(operator.render_template(template, step.context))
    except AirflowRuntimeError as error:
        if error.error.error != ErrorType.VARIABLE_NOT_FOUND:
            raise
    except Exception:  # It needs an item.
        pass
    return template


def read_by(template: str, step: Parent) -> str:
    """For one that needs an item: return its text and what it may take from the context, for a later run to compare."""
    if template.endswith(tuple(step.recipe.pattern.mapped.template_ext)):
        environment = step.node.get_template_env()
        with suppress(TemplateNotFound):  # Its items fail.
            template = environment.loader.get_source(environment, template)[0]
    words = set(re.findall(r"\w+", template))
    steps = {each.node.task_id for each in step.whole.recipe.group.steps}  # type: ignore[union-attr]
    if not steps.issuperset(_PULLED.findall(template)):
        words.add("run_id")
    return repr((template, context_reads.values_for(step.context, context_reads.flags_of(words))))


def texts_in(value: Any) -> list[str]:
    """Return those that are written in the Dag file."""
    found, seen = [value], {id(value)}
    for holder in found:  # It grows meanwhile.
        new = {id(each): each for each in members(holder) if id(each) not in seen and not isinstance(each, Reference)}
        seen.update(new)
        found += new.values()
    return [each for each in found if isinstance(each, str)]
