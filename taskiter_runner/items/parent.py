"""`Parent`: the iterated task in one try, as its items see it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from taskiter_runner.core.policy import ItemPolicy
from taskiter_runner.core.stop import Stop
from taskiter_runner.items.recipe import Recipe
from taskiter_runner.items.resources import Resources
from taskiter_runner.items.steps import StepPlan
from taskiter_runner.sdk.lookups import Lookups


@dataclass(frozen=True)
class Parent:
    node: Any
    """The copy of the Dag's node that Airflow is running."""
    recipe: Recipe
    item_fields: dict[str, Any]
    """The node's callbacks, hooks and assets, as arguments for each item's operator."""
    context: Any
    stop: Stop
    lookups: Lookups
    step: StepPlan | None = None
    """Set if this is not the whole task, but a step of it. Its node and its recipe are then the step's."""

    @cached_property
    def resources(self) -> Resources:
        return self.whole.resources if self.step else Resources(self.context, self.stop)

    @property
    def whole(self) -> Parent:
        return self.step.group if self.step else self

    @property
    def ti(self) -> Any:
        return self.context["ti"]

    @property
    def name(self) -> str:
        """The task id that the user gave."""
        return self.recipe.pattern.mapped.task_id

    @property
    def shown_name(self) -> str:
        """What comes before an item's index in logs and errors: ``work``, or in a mapped task group ``work[3]``."""
        return f"{self.whole.name}[{self.ti.map_index}]" if self.is_in_mapped_group else self.whole.name

    @property
    def policy(self) -> ItemPolicy:
        return self.recipe.policy

    @property
    def is_in_mapped_group(self) -> bool:
        return self.node.get_closest_mapped_task_group() is not None
