"""`ItemPolicy`, and the reading of its spellings."""

from __future__ import annotations

import dataclasses
import inspect
import math
import re
import string
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeGuard

_UNITS = {
    **dict.fromkeys(["ms", "millisecond", "milliseconds"], 0.001),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86400),
}
_NUMBER = r"\d{1,3}(?:[,_]\d{3})+|\d+(?:\.\d*)?|\.\d+"
_RATE = re.compile(rf"({_NUMBER})\s*(?:([a-z]+)\s*)??(?:/|\b(?:per|every|an?)\b)\s*({_NUMBER})?\s*([a-z]+)")
A_RATE = 'starts per unit of time, such as "100/s", "600/min" or "5 per second"'
_PERCENTAGE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:%|percent)")


class Rate(NamedTuple):
    """At most ``starts`` in any ``seconds``."""

    starts: int
    seconds: float

    @classmethod
    def of(cls, starts: float, seconds: float) -> Rate:
        """Round a fractional number of starts down, or below one, stretch the window."""
        return cls(int(starts), seconds) if starts >= 1 else cls(1, seconds / starts)

    def share(self, shares: int) -> Rate:
        """Return the rate that so many can each keep without exceeding this one together."""
        return Rate.of(self.starts / shares, self.seconds)


@dataclasses.dataclass(frozen=True, repr=False)
class Limit:
    """
    One of the limits in an `ItemPolicy`'s ``rate_limit``.

    :param rate: The most in any window, such as ``"100/s"`` or ``"90,000 tokens per minute"``. It may be a template.
    :param cost: A function of a call's arguments. The limit then counts what it returns, in place of calls.
    :param per: A format string over an item's arguments, such as ``"{tenant}"``. Each value has the limit to itself.
    """

    rate: str
    _: dataclasses.KW_ONLY
    cost: Callable[..., float] | None = None
    per: str | None = None

    def __post_init__(self) -> None:
        _check(self, _CHECKS_OF_A_LIMIT)

    def __repr__(self) -> str:
        named = (f"{name}={_shown(value)}" for name in ("cost", "per") if (value := getattr(self, name)))
        return f"Limit({', '.join([repr(self.rate), *named])})"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ItemPolicy:
    """
    How the items of an iterated task are retried, limited and named. Durations are seconds or a ``timedelta``.

    ``revision`` and rates may be templates. Those of rates are rendered again about every 10 s, and 0 pauses the task.

    :param retries: How often a failed item is tried again in place.
    :param retry_delay: The wait before an item's first retry. It doubles with each further one, with jitter.
    :param retry_on: Which errors are retried: exception classes, or a function from the exception to a bool.
    :param timeout: The longest that one attempt may take.
    :param rate_limit: The most starts in any window, retries included: ``"100/s"``, a `Limit`, or a list of those.
    :param stop_after: Start no more once so many items in a row have failed; with a ``per``, none of that value.
    :param tolerated_failures: How many items may fail while the task succeeds: a count, or ``"1%"``.
    :param fail_fast: Start nothing more once more items have failed than are tolerated.
    :param run_in: Where sync items run: ``"thread"`` or ``"process"``.
    :param label: A format string over an item's arguments that names it in logs, errors and reports.
    :param revision: Change it to stop trusting the outcomes of earlier tries and runs.
    :param key: A format string like ``label`` that tells an item from all others, wherever it stands in the input.
    :param keep_inputs: Whose records hold their input: ``"failed"`` (skipped ones too), ``"all"`` or ``"none"``.
    :param reuse_hooks: Whether a hook gets the client or connection that one like it has built on the same thread.
        By default only those do for which that changes nothing.
    :param batch_size: One call gets up to so many items, each iterated argument as a list.
    :param split_failed_batches: Halve a batch whose call raises, until the bad items stand alone.
    :param batch_wait: How long an item of a source or a step waits for its batch to fill.
    :param batch_cost: The most that the items of a batch may cost together.
    :param cost: A function of a call's arguments, for ``batch_cost`` and for the rates that are no `Limit`.
    :param adaptive: Find the width that the service can bear, with ``task_concurrency`` as its ceiling.
    :param incremental: Don't run an item whose key and input are those of a success in the task's latest run.
    :param max_items: Run only the first so many items, as a trial.
    """

    retries: int = 0
    retry_delay: float | timedelta = 1
    retry_on: type[BaseException] | Collection[type[BaseException]] | Callable[[Any], bool] = Exception
    timeout: float | timedelta | None = None
    rate_limit: str | Limit | Sequence[str | Limit] | None = None
    stop_after: int | None = None
    tolerated_failures: int | str = 0
    fail_fast: bool = False
    run_in: Literal["thread", "process"] = "thread"
    label: str | None = None
    revision: str | int | None = None
    key: str | None = None
    keep_inputs: Literal["failed", "all", "none"] = "failed"
    reuse_hooks: bool | None = None
    batch_size: int | None = None
    split_failed_batches: bool = False
    batch_wait: float | timedelta = 1
    batch_cost: float | None = None
    cost: Callable[..., float] | None = None
    adaptive: bool = False
    incremental: bool = False
    max_items: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.retry_on, list | set | frozenset):
            object.__setattr__(self, "retry_on", tuple(sorted(self.retry_on, key=repr)))
        if isinstance(self.rate_limit, list | tuple):
            object.__setattr__(self, "rate_limit", tuple(self.rate_limit) or None)
        if isinstance(self.run_in, str):
            spelt = self.run_in.strip().lower()
            object.__setattr__(self, "run_in", {"threads": "thread", "processes": "process"}.get(spelt, spelt))
        if isinstance(self.keep_inputs, str):
            object.__setattr__(self, "keep_inputs", self.keep_inputs.strip().lower())
        _check(self, _CHECKS)
        for name in ("split_failed_batches", "batch_cost", "batch_wait"):
            if getattr(self, name) != getattr(ItemPolicy, name) and self.batch_size is None:
                raise ValueError(f"ItemPolicy.{name} needs batches; add a batch_size, such as 100")
        if self.batch_cost is not None and self.cost_of_items is None:
            raise ValueError("ItemPolicy.batch_cost needs one function to count by; add a cost to the ItemPolicy")
        if self.cost is not None and self.batch_cost is None and all(each.cost != self.cost for each in self.limits):
            raise ValueError(
                'ItemPolicy.cost counts towards a rate_limit; add one, such as "90,000 tokens per minute". '
                "A Limit has a cost of its own"
            )

    @property
    def limits(self) -> tuple[Limit, ...]:
        given = _as_tuple(self.rate_limit)
        return tuple(each if isinstance(each, Limit) else Limit(each, cost=self.cost) for each in given)

    @property
    def pers(self) -> list[str]:
        """Each ``per`` of its limits, once."""
        return list(dict.fromkeys(limit.per for limit in self.limits if limit.per))

    @property
    def cost_of_items(self) -> Callable[..., float] | None:
        """What ``batch_cost`` counts by: its own ``cost``, or else the only one among its limits."""
        costs = list({id(limit.cost): limit.cost for limit in self.limits if limit.cost}.values())
        return self.cost or (costs[0] if len(costs) == 1 else None)

    def __repr__(self) -> str:
        # A Dag's default_args are serialized through this text, so it holds no memory address.
        changed = (field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default)
        return f"ItemPolicy({', '.join(f'{name}={_shown(getattr(self, name))}' for name in changed)})"


def seconds(duration: float | timedelta) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def is_zero(text: str) -> bool:
    """Say whether a rendered rate is ``"0"``, or one such as ``"0/s"``."""
    match = _RATE.fullmatch(text := text.strip().lower())
    return re.fullmatch(r"0+\.?0*", match[1] if match and match[4] in _UNITS else text) is not None


def parse_rate(text: str) -> Rate | None:
    match = _RATE.fullmatch(text.strip().lower())
    if not match or match[4] not in _UNITS:
        return None
    starts, units = (float(number.replace(",", "")) for number in (match[1], match[3] or "1"))
    return Rate.of(starts, units * _UNITS[match[4]]) if 0 < starts < 1e15 and 0 < units < 1e15 else None


def rate_unit(text: str) -> str | None:
    """Return what a rate says that it counts, such as the ``tokens`` of ``"600 tokens per minute"``."""
    match = _RATE.fullmatch(text.strip().lower())
    return match[2] if match else None


def is_template(value: object) -> bool:
    return isinstance(value, str) and ("{{" in value or "{%" in value)


def is_percentage(tolerated: int | str) -> TypeGuard[str]:
    return isinstance(tolerated, str) and _PERCENTAGE.fullmatch(tolerated.strip().lower()) is not None


def failures_allowed(tolerated: int | str, total: int) -> int:
    """Return how many of ``total`` items may fail. A percentage rounds down."""
    if isinstance(tolerated, str) and (match := _PERCENTAGE.fullmatch(tolerated.strip().lower())):
        return int(Fraction(match[1]) * total / 100)
    return int(tolerated)


def label_fields(label: str) -> list[str]:
    """Return the arguments that a label or a key names."""
    fields = (field for _, field, _, _ in string.Formatter().parse(label) if field is not None)
    return [re.split(r"[.\[]", field)[0] for field in fields]


def _check(options: object, checks: dict[str, tuple[Callable[[Any], object], str]]) -> None:
    for name, (is_valid, expected) in checks.items():
        if not is_valid(value := getattr(options, name)):
            raise ValueError(f"{type(options).__name__}.{name} is {value!r}, but must be {expected}")


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else () if value is None else (value,)


def _is_rate(value: object) -> bool:
    return isinstance(value, str) and (is_template(value) or parse_rate(value) is not None)


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_shown, value))})"
    return getattr(value, "__name__", type(value).__name__) if callable(value) else repr(value)


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_duration(value: object) -> bool:
    return isinstance(value, int | float | timedelta) and not isinstance(value, bool) and 0 <= seconds(value) < math.inf


def _is_exception_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def _is_error_filter(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_exception_class, value))
    return _is_exception_class(value) if isinstance(value, type) else _is_sync_function(value)


def _is_sync_function(value: object) -> bool:
    return callable(value) and not inspect.iscoroutinefunction(value)


def _is_tolerance(value: object) -> bool:
    if not isinstance(value, str):
        return _is_count(value)
    match = _PERCENTAGE.fullmatch(value.strip().lower())
    return Fraction(match[1]) <= 100 if match else value.strip().isdecimal()


def _is_label(value: object) -> bool:
    if not isinstance(value, str):
        return False
    try:
        conversions = {conversion for *_, conversion in string.Formatter().parse(value)}
        return conversions <= {None, "r", "s", "a"} and all(field.isidentifier() for field in label_fields(value))
    except ValueError:
        return False


_CHECKS: dict[str, tuple[Callable[[Any], object], str]] = {
    "retries": (_is_count, "a whole number, 0 or more, such as 3"),
    "retry_delay": (_is_duration, "seconds or a timedelta, such as 0.5"),
    "retry_on": (_is_error_filter, "exception classes or a sync function, such as (ConnectionError, TimeoutError)"),
    "timeout": (
        lambda value: value is None or (_is_duration(value) and seconds(value)),
        "seconds or a timedelta above 0, such as 30",
    ),
    "rate_limit": (
        lambda value: all(isinstance(each, Limit) or _is_rate(each) for each in _as_tuple(value)),
        f"{A_RATE}; a Limit; or a list of those",
    ),
    "stop_after": (lambda value: value is None or (_is_count(value) and value), "a whole number above 0, such as 20"),
    "batch_wait": (_is_duration, "seconds or a timedelta, such as 0.2"),
    "batch_cost": (
        lambda value: value is None or (type(value) in (int, float) and 0 < value < math.inf),
        "a number above 0, such as 8000",
    ),
    "tolerated_failures": (_is_tolerance, 'a count or a percentage, such as 10 or "1%"'),
    "fail_fast": (lambda value: isinstance(value, bool), "True or False"),
    "run_in": (lambda value: value in ("thread", "process"), '"thread" or "process"'),
    "label": (
        lambda value: value is None or _is_label(value),
        'a format string with named fields, such as "{user_id}"',
    ),
    "key": (
        lambda value: value is None or (_is_label(value) and label_fields(value)),
        'a format string with named fields, such as "{user_id}" or "{row[id]}"',
    ),
    "keep_inputs": (lambda value: value in ("failed", "all", "none"), '"failed", "all" or "none"'),
    "reuse_hooks": (lambda value: value is None or isinstance(value, bool), "True, False or None"),
    "batch_size": (lambda value: value is None or (_is_count(value) and value), "a whole number above 0, such as 100"),
    "split_failed_batches": (lambda value: isinstance(value, bool), "True or False"),
    "cost": (
        lambda value: value is None or _is_sync_function(value),
        "a sync function of the call's arguments, such as lambda text: len(text) / 4",
    ),
    "adaptive": (lambda value: isinstance(value, bool), "True or False"),
    "incremental": (lambda value: isinstance(value, bool), "True or False"),
    "max_items": (lambda value: value is None or (_is_count(value) and value), "a whole number above 0, such as 100"),
    "revision": (lambda value: value is None or type(value) in (str, int), 'a string or a whole number, such as "2"'),
}
_CHECKS_OF_A_LIMIT = {
    "rate": (_is_rate, A_RATE),
    "cost": _CHECKS["cost"],
    "per": (
        lambda value: value is None or (_is_label(value) and label_fields(value) and not is_template(value)),
        'a format string with named fields, such as "{tenant}" or "{row[account]}"',
    ),
}
