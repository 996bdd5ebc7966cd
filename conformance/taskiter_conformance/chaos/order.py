"""What a trial tells the processes of one try, and what it expects of them."""

from __future__ import annotations

import random
from decimal import Decimal
from typing import Any

import msgspec

from taskiter_conformance.chaos.plan import Plan


class Order(msgspec.Struct, frozen=True):
    api_url: str
    workload: str
    plan: Plan
    is_struck: bool
    """If not, the items take no time."""
    held: int | None
    """The item that waits, once started, until it is released."""
    broken: list[int]
    try_number: int


class Found(msgspec.Struct):
    """What the downstream task finds at one index: the item's record, and its value in the result."""

    key: int | str
    state: str
    try_number: int | None
    input: dict[str, Any] | None
    error: str | None
    value: str | None
    execution: str | None


def expected_value(plan: Plan, item: list[Any], shared: list[str]) -> Any:
    """Return what a clean run gives for an item."""
    number, text = item
    # Compression must not make every large value small.
    padding = "é" * (plan.padding // 6) if number % 2 else random.Random(number).randbytes(plan.padding // 2).hex()
    return None if number % 7 == 3 else (Decimal(number), f"{text} {shared}", padding)
