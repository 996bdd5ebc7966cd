"""What counts as a step's input besides its shared arguments, in forms that have a fingerprint."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from airflow.sdk import XComArg
from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
from jinja2 import TemplateError, meta

from taskiter_runner.core.graph import Node
from taskiter_runner.inputs import own_code
from taskiter_runner.inputs.calls import GeneratorCall
from taskiter_runner.inputs.sources import Source
from taskiter_runner.inputs.step_values import Known, OfItem
from taskiter_runner.items import context_reads
from taskiter_runner.items.parent import Parent
from taskiter_runner.items.recipe import Step
from taskiter_runner.sdk.isolation import members
from taskiter_runner.sdk.pattern import Pattern
from taskiter_runner.sdk.xcom_args import Reference

_OF_AN_ITEM = re.compile(r"\b(?:ti|task_instance|task)\b")
_EXPRESSION = re.compile(r"\{[{%].*?[%}]\}", re.DOTALL)
_VARIABLE = re.compile(r"\b(?:var\.value|var\.json|conn)\.(?!get\b)\w+(?:\.\w+\b(?!\())*")
_ANY_FILE = "a file that is chosen as it renders"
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


def read_by(template: str, step: Parent, steps: Collection[str]) -> Any:
    """
    Return what a later Dag run compares of a template that renders otherwise for an item than for none.

    That is its text and that of the files which it includes, and what it may take from the context.

    :param steps: The task ids of the group's.
    """
    environment, texts = step.node.get_template_env(), {template: template}
    names = [template] if template.endswith(tuple(step.recipe.pattern.mapped.template_ext)) else [""]
    for name in names:  # It grows meanwhile.
        with suppress(TemplateError):  # Its items fail.
            text = texts[name] = environment.loader.get_source(environment, name)[0] if name else template
            names += {each or _ANY_FILE for each in meta.find_referenced_templates(environment.parse(text))} - {*names}
    whole = "\n".join(texts[name] for name in sorted(texts))
    if not _OF_AN_ITEM.search(whole):
        return None
    variables = [rendered_for_no_item(f"{{{{ {each} }}}}", step) for each in _VARIABLE.findall(whole)]
    words = set(re.findall(r"\w+", " ".join(_EXPRESSION.findall(_VARIABLE.sub("", whole)))))
    words |= {"run_id"} if _ANY_FILE in names or not set(steps).issuperset(_PULLED.findall(whole)) else set()
    macros = own_code.behind([step.node.dag.user_defined_macros, step.node.dag.user_defined_filters]).digests
    own = {name: each for name, each in (step.node.dag.user_defined_macros or {}).items() if name in words}
    return whole, variables, context_reads.values_for(step.context, context_reads.flags_of(words)), macros, own


def texts_in(value: Any) -> list[str]:
    """Return those that are written in the Dag file."""
    found, seen = [value], {id(value)}
    for holder in found:  # It grows meanwhile.
        new = {id(each): each for each in members(holder) if id(each) not in seen and not isinstance(each, Reference)}
        seen.update(new)
        found += new.values()
    return [each for each in found if isinstance(each, str)]
