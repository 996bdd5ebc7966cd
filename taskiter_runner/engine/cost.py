"""What a call counts for under the rate limit."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

from taskiter_runner.core.block import Slice
from taskiter_runner.core.errors import message_of
from taskiter_runner.core.policy import ItemPolicy, Rate, rate_unit
from taskiter_runner.core.signature import Signature
from taskiter_runner.sdk.isolation import own_copy

log = logging.getLogger("taskiter")

_CALLS = ("start", "call", "request", "req", "query", "querie", "attempt", "op", "operation", "run", "task", "time")
_BATCHES = ("batch", "batche")


class BadCost(ValueError):
    """Another attempt would cost the same, so none is made."""


class Cost:
    """
    Any thread may use it.

    :param rate: This task instance's, which for a share is a part of the policy's.
    :param shared: Gives a copy of the partial arguments.
    """

    def __init__(self, function: Callable[..., Any], rate: Rate, shared: Callable[[], Mapping[str, Any]]) -> None:
        self._function = function
        self._signature = Signature(function)
        self._rate = rate
        self._shared = shared

    def of(self, given: Slice) -> float:
        try:
            cost = self._signature.call(self._function, own_copy(given.arguments), self._shared)
        except Exception as error:
            raise BadCost(f"ItemPolicy.cost raised {type(error).__name__}: {message_of(error)}") from error
        try:
            number = math.nan if isinstance(cost, str | bytes) else float(cost)
        except Exception:
            number = math.nan
        if not number >= 0:
            shown = repr(cost) if isinstance(cost, int | float | None) else f"a {type(cost).__name__}"
            raise BadCost(f"ItemPolicy.cost returned {shown}, but must return a number, 0 or more")
        if number > self._rate.starts:
            raise BadCost(
                f"ItemPolicy.cost is {number:,.10g} for this call, and rate_limit allows this task instance only "
                f"{self._rate.starts:,} in {self._rate.seconds:g} s; "
                "raise the limit, or make the item or the batch smaller"
            )
        return number


def warn_of_uncounted_unit(policy: ItemPolicy) -> None:
    unit = rate_unit(policy.rate_limit) if policy.rate_limit and policy.cost is None else None
    if unit and unit.removesuffix("s") not in (*_CALLS, *(_BATCHES if policy.batch_size else ["item"])):
        log.warning(
            'rate_limit="%s" counts each call as one of its %s. To count otherwise, give ItemPolicy a cost, '
            "which is a function from a call's arguments to its %s",
            *(policy.rate_limit, unit, unit),
        )
