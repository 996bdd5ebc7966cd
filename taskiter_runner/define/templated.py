"""The options that may be templates: ``task_concurrency``, ``rate_limit`` and ``revision``."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from jinja2 import TemplateSyntaxError

from taskiter_runner.core.policy import is_template
from taskiter_runner.inputs.calls import blame
from taskiter_runner.items.recipe import Recipe

WIDEST = 100_000

_OF_ONE_INSTANCE = re.compile(
    r"\b(?:(?:ti|task_instance)\.(?:id|task_id|map_index|try_number|start_date|hostname)|task\.task_id)\b"
    r"|\btask_instance_key_str\b|\{\{\s*try_number\b"
)


def templates_of(recipe: Recipe) -> dict[str, str]:
    policy = recipe.policy
    given = {"task_concurrency": recipe.concurrency, "rate_limit": policy.rate_limit, "revision": policy.revision}
    return {option: value for option, value in given.items() if isinstance(value, str) and is_template(value)}


def check_concurrency(value: Any, task: str) -> None:
    if type(value) is not int or not 1 <= value <= WIDEST:
        raise ValueError(f"task_concurrency of {task} is {value!r}, but must be a whole number from 1 to {WIDEST:,}")


def check_syntax(recipe: Recipe) -> None:
    mapped = recipe.pattern.mapped
    for option, template in templates_of(recipe).items() if mapped.dag else ():
        try:
            mapped.get_template_env().parse(template)
        except TemplateSyntaxError as error:
            raise ValueError(f"{option} of {mapped.task_id} is {template!r}, which is no template: {error}") from None


def check_for_shares(recipe: Recipe) -> None:
    if found := _OF_ONE_INSTANCE.search(templates_of(recipe).get("revision", "")):
        raise ValueError(
            f"the revision of {recipe.pattern.mapped.task_id} uses {found[0].lstrip('{ ')}, on which its shares would "
            "disagree; use something that is the same for the whole run, such as a param or a variable"
        )


def rendered(recipe: Recipe, options: Collection[str], context: Any) -> Recipe:
    """Return the recipe with these of its options rendered."""
    for option, template in templates_of(recipe).items():
        if option in options:
            try:
                recipe = _with(recipe, option, context["ti"].task.render_template(template, context))
            except Exception as error:
                blame(error, f"{option} of {recipe.pattern.mapped.task_id} comes from the template {template!r}")
                raise
    return recipe


def _with(recipe: Recipe, option: str, value: Any) -> Recipe:
    if option == "task_concurrency":
        value = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
        check_concurrency(value, recipe.pattern.mapped.task_id)
        return replace(recipe, concurrency=value)
    # Text even if the Dag renders native objects, as a revision may well be a date.
    text: Any = str(value)
    if option == "rate_limit" and is_template(text):
        raise ValueError(f"ItemPolicy.rate_limit is {text!r} after rendering, and is rendered only once")
    return replace(recipe, policy=replace(recipe.policy, **{option: text}))
