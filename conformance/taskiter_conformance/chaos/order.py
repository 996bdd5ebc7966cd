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
    """The index that waits, once started, until it is released."""
    broken: list[int]


def expected_value(plan: Plan, item: list[Any], shared: list[str]) -> Any:
    """Return what a clean run gives for an item."""
    index, text = item
    # Compression must not make every large value small.
    padding = "é" * (plan.padding // 6) if index % 2 else random.Random(index).randbytes(plan.padding // 2).hex()
    return None if index % 7 == 3 else (Decimal(index), f"{text} {shared}", padding)
