"""`Recipe`: all that a Dag file says about an iterated task."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from taskiter_runner.core.policy import ItemPolicy
from taskiter_runner.inputs.fingerprinter import Fingerprinter
from taskiter_runner.inputs.items import Product, Rows, in_order
from taskiter_runner.sdk.pattern import Pattern


@dataclass(frozen=True)
class Recipe:
    pattern: Pattern
    inputs: Product | Rows
    concurrency: Any
    """A number or None. Until the task starts it may also be a template."""
    policy: ItemPolicy

    def digest(self) -> str:
        """Changes when the input or a partial argument is edited, and is the same in every process."""
        pattern = self.pattern
        names = list(self.inputs.value) if isinstance(self.inputs, Product) else None  # Their order is the items'.
        values = [in_order(each) for each in self.inputs.value.values()] if names else self.inputs.value
        parts = [names, values, pattern.operator_arguments, pattern.function_arguments, self.concurrency]
        return Fingerprinter("ignored", lenient=True).digest([*parts, repr(self.policy)])[:16]
