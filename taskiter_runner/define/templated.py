"""The options that may be templates: ``task_concurrency``, ``rate_limit`` and ``revision``."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from jinja2 import TemplateSyntaxError

from taskiter_runner.core.policy import is_template
from taskiter_runner.items.recipe import Recipe
from taskiter_runner.task.steering import rendered

_OF_ONE_INSTANCE = re.compile(
    r"\b(?:(?:ti|task_instance)\.(?:id|task_id|map_index|try_number|start_date|hostname)|task\.task_id)\b"
    r"|\btask_instance_key_str\b|\{\{\s*try_number\b"
)


def _templates_of(recipe: Recipe) -> list[tuple[str, str]]:
    given = [("task_concurrency", recipe.concurrency), ("revision", recipe.policy.revision)]
    given += [("rate_limit", limit.rate) for limit in recipe.policy.limits]
    return [(option, str(value)) for option, value in given if is_template(value)]


def check_syntax(recipe: Recipe) -> None:
    mapped = recipe.pattern.mapped
    for option, template in _templates_of(recipe) if mapped.dag else ():
        try:
            mapped.get_template_env().parse(template)
        except TemplateSyntaxError as error:
            raise ValueError(f"{option} of {mapped.task_id} is {template!r}, which is no template: {error}") from None


def check_for_shares(recipe: Recipe) -> None:
    if found := _OF_ONE_INSTANCE.search(dict(_templates_of(recipe)).get("revision", "")):
        raise ValueError(
            f"the revision of {recipe.pattern.mapped.task_id} uses {found[0].lstrip('{ ')}, on which its shares would "
            "disagree; use something that is the same for the whole run, such as a param or a variable"
        )


def with_revision(recipe: Recipe, context: Any) -> Recipe:
    """Return the recipe with that rendered. The others are the running task's to render, again and again."""
    if not isinstance(template := recipe.policy.revision, str) or not is_template(template):
        return recipe
    # Text even if the Dag renders native objects, as a revision may well be a date.
    revision = rendered(template, "revision", recipe.pattern.mapped.task_id, context, str)
    return replace(recipe, policy=replace(recipe.policy, revision=revision))
