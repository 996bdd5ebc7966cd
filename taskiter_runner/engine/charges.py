"""What a call counts for under each limit, and for which values of ``per``."""

from __future__ import annotations

import logging
import math
import re
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from typing import Any

from taskiter_runner.core.block import Block, Charge, Slice
from taskiter_runner.core.errors import message_of
from taskiter_runner.core.keys import digest_of
from taskiter_runner.core.policy import ItemPolicy, Limit, rate_unit
from taskiter_runner.core.signature import Signature
from taskiter_runner.engine.windows import Meter
from taskiter_runner.sdk.isolation import own_copy
from taskiter_runner.sdk.masking import is_sensitive

log = logging.getLogger("taskiter")

_CALLS = ("start", "call", "request", "req", "query", "querie", "attempt", "op", "operation", "run", "task", "time")
_BATCHES = ("batch", "batche")


class BadCost(ValueError):
    """Another attempt would cost the same, so none is made."""


class BadPer(BadCost):
    """The same for a value that can't be made."""


class Charges:
    """
    Any thread may use it.

    :param shared: The partial arguments, for ``per``.
    :param copy_shared: Gives a copy of them, for a ``cost``.
    :param common: For a step that iterates, the arguments that all calls of one item have.
    """

    def __init__(
        self,
        policy: ItemPolicy,
        shared: Mapping[str, Any],
        copy_shared: Callable[[], Mapping[str, Any]],
        common: Collection[str] = (),
    ) -> None:
        self.pers = policy.pers
        self._secret = {per for per in self.pers if any(map(is_sensitive, re.findall(r"\w+", per)))}
        """Those that name the likes of ``api_key``. A value is shown, so for these it is a digest."""
        self._policy = policy
        self._shared, self._copy_shared, self._common = dict(shared), copy_shared, common
        self._functions = [limit.cost for limit in policy.limits]
        self._signatures = {id(each): Signature(each) for each in (*self._functions, policy.cost_of_items) if each}
        self._ones = (1.0,) * len(self._functions)

    def of(self, given: Slice) -> Charge:
        """Return it, and keep it with the slice. It never raises."""
        if given.charge is None:
            try:
                given.charge = self._charge(given)
            except BadCost as error:
                given.charge = Charge((), (), len(given.positions), error)
        return given.charge

    def values_in(self, block: Block) -> list[tuple[str, ...]]:
        """Return each item's. One that has none gets an error."""
        return self._for_each(block, lambda at: self._values(_arguments_at(block, at)), ())

    def costs_in(self, block: Block) -> list[float]:
        """Return what each item counts for in a batch. One that fits into none gets an error."""
        function, most = self._policy.cost_of_items, self._policy.batch_cost
        assert function is not None and most is not None

        def cost_at(at: int) -> float:
            if (cost := self._cost(function, block.cut(at, at + 1).as_batch().arguments)) > most:
                raise BadCost(
                    f"the cost of this item is {cost:,.10g}, and ItemPolicy.batch_cost is {most:,.10g}; "
                    "raise that, or make the item smaller"
                )
            return cost

        return self._for_each(block, cost_at, 0.0)

    def _for_each(self, block: Block, find: Callable[[int], Any], failed: Any) -> list[Any]:
        found = []
        for at, has_error in enumerate(block.filled(block.errors)):
            try:
                found.append(failed if has_error else find(at))
            except BadCost as error:
                found.append(failed)
                block.put("errors", at, error)
        return found

    def _charge(self, given: Slice) -> Charge:
        items = len(given.positions)
        if given.error is not None:
            return Charge((), (), items, given.error)
        values = self._values(_arguments_at(given.block, 0) if given.is_batch else given.arguments)
        if not self._signatures:
            return Charge(values, self._ones, items)
        functions = {id(each): each for each in self._functions if each}
        costs = {key: self._cost(function, given.arguments) for key, function in functions.items()}
        return Charge(values, tuple(costs.get(id(each), 1.0) for each in self._functions), items)

    def _values(self, arguments: dict[str, Any]) -> tuple[str, ...]:
        names, values = ChainMap(arguments, self._shared) if self._shared else arguments, []
        for per in self.pers:
            try:
                value = per.format_map(names)
                values.append(f"***~{digest_of(value)}" if per in self._secret else value)
            except Exception as error:
                cause = f"{type(error).__name__}: {message_of(error)}"
                raise BadPer(f"the per {per!r} of a Limit can't be made from this item ({cause})") from None
        return tuple(values)

    def _cost(self, function: Callable[..., Any], arguments: dict[str, Any]) -> float:
        whose = "ItemPolicy.cost" if function is self._policy.cost else "the cost of a Limit"
        own = {name: value for name, value in arguments.items() if name not in self._common}

        def shared() -> Mapping[str, Any]:
            return {**self._copy_shared(), **own_copy({name: arguments[name] for name in self._common})}

        try:
            cost = self._signatures[id(function)].call(function, own_copy(own), shared)
        except Exception as error:
            raise BadCost(f"{whose} raised {type(error).__name__}: {message_of(error)}") from error
        try:
            number = math.nan if isinstance(cost, str | bytes) else float(cost)
        except Exception:
            number = math.nan
        if not number >= 0:
            shown = repr(cost) if isinstance(cost, int | float | None) else f"a {type(cost).__name__}"
            raise BadCost(f"{whose} returned {shown}, but must return a number, 0 or more")
        return number


def too_dear(charge: Charge, meter: Meter) -> BadCost:
    return BadCost(
        f"the cost of this item is {charge.costs[meter.number]:,.10g}, and the rate_limit {meter.text} allows "
        f"this task instance only {meter.rate.starts:,} in {meter.rate.seconds:g} s; "
        "raise the limit, or make the item smaller"
    )


def warn_of_uncounted_unit(policy: ItemPolicy, limit: Limit, text: str) -> None:
    """:param text: The limit's rate, rendered."""
    unit = rate_unit(text) if limit.cost is None else None
    if unit and unit.removesuffix("s") not in (*_CALLS, *(_BATCHES if policy.batch_size else ["item"])):
        log.warning(
            'The rate_limit "%s" counts each call as one of its %s. To count otherwise, give it a cost, '
            "which is a function from a call's arguments to its %s",
            *(text, unit, unit),
        )


def _arguments_at(block: Block, at: int) -> dict[str, Any]:
    return (block.common[at] or {}) | block.arguments[at] if block.common else block.arguments[at]
