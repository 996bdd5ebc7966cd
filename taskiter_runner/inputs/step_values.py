"""The references by which a step takes its item's arguments and other steps' values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, NoReturn

from airflow.sdk import XComArg
from airflow.sdk.definitions.xcom_arg import ConcatXComArg, MapXComArg, PlainXComArg, ZipXComArg

from taskiter_runner.core.graph import RETURN_KEY, split_key, step_key
from taskiter_runner.inputs.calls import GeneratorCall
from taskiter_runner.sdk.instance import step_call_of
from taskiter_runner.sdk.isolation import COPY, Copier, own_copy
from taskiter_runner.sdk.xcom_args import Reference
from taskiter_runner.storage import codec


class OfItem(Reference):
    """A value that differs from item to item."""

    def value_in(self, flight: Any) -> Any:
        """It may be the very one that other steps get."""
        raise NotImplementedError

    def iter_references(self) -> Iterator[Any]:
        return iter(())

    def resolve(self, context: Any) -> Any:
        if (call := step_call_of(context["ti"])) is None:
            raise TypeError(f"{self!r} can only be taken by a step of its own iterated task group")
        return call.value_of(self)


@dataclass(frozen=True)
class ItemArgument(OfItem, XComArg):
    """What the group's function gets in place of an iterated argument. Like an output, it has ``.map()``."""

    name: str
    default: Any = Parameter.empty

    def __new__(cls, *_: Any) -> ItemArgument:
        return object.__new__(cls)

    def value_in(self, flight: Any) -> Any:
        if (value := flight.arguments.get(self.name, self.default)) is Parameter.empty:
            raise TypeError(f"the item has no {self.name!r}, which is an argument of its task group")
        return value

    def __format__(self, _: str) -> NoReturn:
        self._refuse("put into a string")

    def __getitem__(self, _: object) -> NoReturn:
        self._refuse("taken apart")

    def _refuse(self, use: str) -> NoReturn:
        raise TypeError(
            f"{self.name} has no value while the task group is defined, and so can't be {use}; do that in a task"
        )


@dataclass(frozen=True)
class StepValue(OfItem):
    step: int
    key: str = RETURN_KEY
    may_be_missing: bool = True
    """Airflow gives None for a missing return value, and for a missing key of ``multiple_outputs``."""

    def value_in(self, flight: Any) -> Any:
        if (xcoms := flight.xcoms[self.step]) and self.key in xcoms:
            return codec.decode(xcoms[self.key])
        value = flight.held.get(self.step)
        if self.key == RETURN_KEY:
            return value
        if self.may_be_missing:
            return [each.get(self.key) for each in value] if type(value) is list else value and value.get(self.key)
        raise LookupError(f"an earlier step has pushed no XCom with the key {self.key!r} for this item")


@dataclass(frozen=True)
class Known(Reference):
    """Stands for a value from outside the group, which is read once. Like any that a task gives, it is no template."""

    value: Any

    def iter_references(self) -> Iterator[Any]:
        return iter(())

    def resolve(self, context: Any) -> Any:
        return own_copy(self.value)


class StepOutput(PlainXComArg):
    """The output of a step, once its group is one task: to a step its item's value, and to others all items'."""

    __slots__ = ()

    map, zip, concat = XComArg.map, XComArg.zip, XComArg.concat

    @classmethod
    def replace(cls, output: PlainXComArg, node: Any, step: str | None) -> None:
        """:param step: None for the one that gives the result."""
        output.operator, output.key = node, step_key(step, output.key) if step else output.key
        output.__class__ = cls

    def __getitem__(self, item: str) -> XComArg:
        output: Any = super().__getitem__(item)
        self.replace(output, self.operator, split_key(self.key)[0])
        return output  # type: ignore[no-any-return]

    def set_downstream(self, task_or_task_list: Any, edge_modifier: Any = None) -> None:
        for other in task_or_task_list if isinstance(task_or_task_list, Sequence) else [task_or_task_list]:
            self.update_relative(other, upstream=False)
        super().set_downstream(task_or_task_list, edge_modifier)

    def update_relative(self, other: Any, upstream: bool = True, edge_modifier: Any = None) -> None:
        """Note who follows this step. In the Dag that is an edge from the whole group."""
        group, name = self.operator.recipe.group, split_key(self.key)[0]  # type: ignore[union-attr]
        step = group.steps[group.position_of(name)]
        step.children_outside.update(() if upstream else (task.task_id for task in other.roots))

    def resolve(self, context: Any) -> Any:
        call = step_call_of(context["ti"])
        own = call and call.step.reference_for(self)
        return call.value_of(own) if own else super().resolve(context)


def with_leaves(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """Return a copy of its containers, with what ``leaf`` makes of each reference that has no other in it."""

    def stand_in(part: Any) -> Any:
        if isinstance(part, MapXComArg):
            return MapXComArg(stand_in(part.arg), part.callables)
        if isinstance(part, ZipXComArg):
            return ZipXComArg(list(map(stand_in, part.args)), fillvalue=part.fillvalue)
        if isinstance(part, ConcatXComArg):
            return ConcatXComArg(list(map(stand_in, part.args)))
        if isinstance(part, Reference) and not isinstance(part, GeneratorCall):
            return leaf(part)
        return COPY if isinstance(part, dict | list | tuple | set) else part

    return Copier(stand_in).copy(value)


def leaves_in(value: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    with_leaves(value, note)
    return found


def filler(value: Any) -> Callable[[Any], Any]:
    """Return a function from an item's flight to an argument with its values. That must hold no ``.map()``."""
    if isinstance(value, OfItem):
        return value.value_in
    return lambda flight: with_leaves(
        value, lambda leaf: leaf.value if isinstance(leaf, Known) else leaf.value_in(flight)
    )


def copy_of(reference: OfItem, flight: Any) -> Any:
    return own_copy(reference.value_in(flight))
