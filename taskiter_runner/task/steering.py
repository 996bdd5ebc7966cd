"""``task_concurrency`` and the rates of ``rate_limit`` as they stand now, which for a template is as last rendered."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from taskiter_runner.core.policy import A_RATE, is_template, is_zero, parse_rate
from taskiter_runner.core.stop import Stop, Stopped
from taskiter_runner.inputs.calls import blame
from taskiter_runner.sdk.lookups import unshared
from taskiter_runner.sdk.masking import describe, holds_a_secret, one_line

if TYPE_CHECKING:
    from taskiter_runner.items.parent import Parent

log = logging.getLogger("taskiter")

WIDEST = 100_000
INTERVAL = 10.0


def checked_concurrency(value: Any, task: str, *, least: int = 1) -> int:
    if type(value) is not int or not least <= value <= WIDEST:
        raise ValueError(f"task_concurrency of {task} is {value!r}, but must be a whole number from 1 to {WIDEST:,}")
    return value


def rendered(template: str, option: str, task: str, context: Any, parse: Callable[[Any], Any]) -> Any:
    try:
        return parse(context["ti"].task.render_template(template, context))
    except Exception as error:
        blame(error, f"{option} of {task} comes from the template {template!r}")
        raise


class Setting:
    """One option of a task or a step. Any thread may read its value. It raises if that is bad at first."""

    def __init__(self, option: str, given: Any, task: str, context: Any) -> None:
        self.option = option
        self.is_template = is_template(given)
        self._given, self._task, self._context = given, task, context
        self._complaint: str | None = None
        self.value: Any = self._render() if self.is_template else given

    @property
    def is_zero(self) -> bool:
        return is_zero(str(self.value))

    @property
    def shown(self) -> str:
        """Airflow masks the value of a variable with a name such as ``token_budget``. Its numbers are no secret."""
        if holds_a_secret(text := str(self.value)) and (rate := parse_rate(text)):
            return f"{rate.starts:,} in {rate.seconds:g} s"
        return text

    def render_again(self) -> bool:
        """Say whether it has changed."""
        try:
            value, self._complaint = self._render(), None
        except Stopped:
            raise
        except Exception as error:
            if (complaint := describe(error)) != self._complaint:
                log.warning("%s, and its template can't be used now: %s", self.in_words("stays"), complaint)
            self._complaint = complaint
            return False
        has_changed, self.value = bool(value != self.value), value
        if has_changed:
            log.info(self.in_words("is now"))
        return has_changed

    def in_words(self, verb: str) -> str:
        pause = ", so nothing starts" if self.is_zero else ""
        return f"{self.option} of {self._task} {verb} {one_line(self.shown)}{pause}"

    def _render(self) -> Any:
        parse = self._concurrency if self.option == "task_concurrency" else _rate
        return rendered(self._given, self.option, self._task, self._context, parse)

    def _concurrency(self, value: Any) -> int:
        value = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
        return checked_concurrency(value, self._task, least=0)


class Settings:
    """Those of a task, a group or a step."""

    def __init__(self, parent: Parent) -> None:
        name, context = parent.name, parent.whole.context
        self.concurrency = Setting("task_concurrency", parent.recipe.concurrency, name, context)
        self.rates = [Setting("rate_limit", limit.rate, name, context) for limit in parent.policy.limits]
        self.templates = [each for each in (self.concurrency, *self.rates) if each.is_template]

    @property
    def paused_by(self) -> str | None:
        return next((each.option for each in self.templates if each.is_zero), None)


def steer(templates: list[Setting], apply: Callable[[], None], stop: Stop, is_over: Callable[[float], bool]) -> None:
    """For a thread of its own. ``is_over`` waits for up to so many seconds."""
    for setting in templates:
        log.info(setting.in_words("is"))
    while not is_over(INTERVAL):
        stop.check()
        with unshared():
            changes = [setting.render_again() for setting in templates]
        if any(changes):
            apply()


def _rate(value: Any) -> str:
    if not (parse_rate(text := str(value).strip()) or is_zero(text)):
        raise ValueError(f"ItemPolicy.rate_limit is {text!r}, but must be {A_RATE}")
    return text
