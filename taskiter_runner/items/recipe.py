"""`Recipe`: all that a Dag file says about an iterated task."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from airflow.sdk.definitions.xcom_arg import MapXComArg, PlainXComArg

from taskiter_runner.core.policy import ItemPolicy
from taskiter_runner.inputs.fingerprinter import Fingerprinter
from taskiter_runner.inputs.items import Items, Product, Rows, in_order
from taskiter_runner.sdk.pattern import Pattern
from taskiter_runner.sdk.shapes import is_iterated


@dataclass(frozen=True)
class Step:
    """A task of an iterated task group."""

    name: str
    node: Any
    """An iterated task that is in no Dag. Its partial arguments refer to the item's values."""
    iterates: bool
    """Whether it has an input of its own. If not, it is called once for each item."""
    outside: int
    """How many upstream tasks it would have outside the group."""
    children_outside: set[str]
    """The tasks that have been made to follow it, as by ``>>``."""
    of_constructor: dict[str, Any]
    """The fields of any operator that its operator's constructor sets for itself."""

    def field(self, name: str) -> Any:
        return self.of_constructor[name] if name in self.of_constructor else getattr(self.node, name)


@dataclass(frozen=True)
class Group:
    steps: tuple[Step, ...]
    """Each comes after those that it follows."""
    result: int | None
    taken: list[Any]
    """The references to outside tasks' values among the steps' arguments."""
    partial_arguments: dict[str, Any]
    """Those of the group's function. A step may have them by closure."""
    task_group: Any
    """Airflow's own, which is in no Dag any more."""

    def position_of(self, name: str | None) -> int:
        """:param name: A step's, or None for the one that gives the result."""
        at = self.result if name is None else [step.name for step in self.steps].index(name)
        assert at is not None
        return at


@dataclass(frozen=True)
class Recipe:
    pattern: Pattern
    inputs: Product | Rows
    concurrency: Any
    """A number, a template or None."""
    policy: ItemPolicy
    group: Group | None = None
    """If it is a task group. Its pattern then only says how the whole is scheduled."""

    @property
    def of_steps(self) -> list[Recipe]:
        """Those of its steps, of which a task is its own only one."""
        return [step.node.recipe_in_force() for step in self.group.steps] if self.group else [self]

    @property
    def key_givers(self) -> list[Any]:
        """The iterated tasks through which its items inherit their keys, from the nearest to their maker."""
        given = self.inputs.value
        if isinstance(self.inputs, Product):
            given = next(iter(given.values())) if len(given) == 1 else None
        while isinstance(given, MapXComArg):
            given = given.arg
        node: Any = given.operator if isinstance(given, PlainXComArg) else None
        return [node, *node.recipe.key_givers] if is_iterated(node) and not self.policy.key else []

    def open(self, context: Any, check_stop: Callable[[], None]) -> Items:
        items = self.inputs.open(context, check_stop)
        return items if self.policy.max_items is None else items.first(self.policy.max_items)

    def digest(self) -> str:
        """Changes when the input or a partial argument is edited, and is the same in every process."""
        pattern = self.pattern
        names = list(self.inputs.value) if isinstance(self.inputs, Product) else None  # Their order is the items'.
        values = [in_order(each) for each in self.inputs.value.values()] if names else self.inputs.value
        parts = [names, values, pattern.operator_arguments, pattern.function_arguments, self.concurrency]
        parts += [self.group.partial_arguments] if self.group else []
        for step in self.group.steps if self.group else ():
            parts += [step.name, sorted(step.node.upstream_task_ids), step.node.iterated]
        return Fingerprinter("ignored", lenient=True).digest([*parts, repr(self.policy)])[:16]
