"""One step of a group in one try, and what a call of it can ask of its item."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from taskiter_runner.core.block import Slice
from taskiter_runner.core.flight import Flight, Values
from taskiter_runner.core.graph import RETURN_KEY, Graph, split_key
from taskiter_runner.inputs.step_values import OfItem, StepValue, copy_of
from taskiter_runner.sdk.xcom_args import is_arg_set
from taskiter_runner.storage import codec


@dataclass(frozen=True)
class StepPlan:
    group: Any
    """The `Parent` of the whole task."""
    graph: Graph
    at: int
    """Its position in the graph."""
    taken: dict[str, Any] = field(default_factory=dict)
    """The arguments that hold references to the item's values."""
    late: set[str] = field(default_factory=set)
    """Those of them that are resolved as they are rendered, since they also hold templates or ``.map()``."""
    owned: set[str] = field(default_factory=set)
    """Those that are a value in memory which nothing else will see, and so need no copy."""
    retries: int = 0
    outlets: list[Any] = field(default_factory=list)
    iterates: bool = False
    has_source: bool = False
    in_memory: frozenset[int] = frozenset()
    """The steps that store no value."""
    called_once: Collection[int] = ()
    """The steps that get an item's values in one call, with no retry."""
    lists_input: bool = False
    """Whether this is not the step itself, but the call that lists what it iterates over for an item."""

    @property
    def name(self) -> str:
        return self.graph.nodes[self.at].name

    @property
    def hands_on(self) -> bool:
        """Whether what it returns is needed, and is not stored."""
        return self.lists_input or bool(self.graph.nodes[self.at].readers)

    @property
    def keeps_state(self) -> bool:
        """Whether its keys in the task state store outlast a try. Its input may differ, or its work be cleaned up."""
        nodes = self.graph.nodes
        return not (nodes[self.at].needs or any(nodes[at].may_follow_a_failure for at in self.graph.after(self.at)))

    def is_read_once(self, giver: int) -> bool:
        readers = self.graph.nodes[giver].readers
        return len(readers) == 1 and readers[0] in self.called_once

    def position_of(self, task_id: Any) -> int | None:
        return next((at for at, node in enumerate(self.graph.nodes) if node.task_id == task_id), None)

    def reference_for(self, output: Any) -> StepValue | None:
        return reference_for(output, self.group.name, self.group.recipe.group)


def reference_for(output: Any, task_id: str, group: Any) -> StepValue | None:
    """Return what a `StepOutput` is to the steps of a group, or None if it is another group's."""
    if output.operator.task_id != task_id:
        return None
    name, key = split_key(output.key)
    at = group.position_of(name)
    return StepValue(at, key, key == RETURN_KEY or group.steps[at].field("multiple_outputs"))


class StepCall:
    """In a batch, whatever is asked of the item is a list with a value for each."""

    def __init__(self, step: StepPlan, given: Slice, *, is_rendering: bool) -> None:
        self.step = step
        self._is_rendering = is_rendering
        self._given = given

    @property
    def label(self) -> str:
        position = None if self._given.is_batch else self._given.members[0].position
        return f"step {self.step.name}" if position is None else f"step {self.step.name}[{position}]"

    def instance_fields(self, parent: Any) -> dict[str, Any]:
        """Return those in which its ``ti`` differs from an item's. A retry in place counts as a try."""
        position = self._given.members[0].position
        self._note_context()
        return {
            "task_id": self.step.graph.nodes[self.step.at].task_id,
            "index": self._given.index if position is None else position,
            "try_number": parent.try_number + self._given.retries,
            "max_tries": parent.try_number - 1 + self.step.retries,
        }

    def value_of(self, reference: OfItem) -> Any:
        if isinstance(reference, StepValue) and reference.step not in self.step.graph.nodes[self.step.at].needs:
            self._refuse_value_in_memory(reference.step, reference.key)
        return self._one_or_all([copy_of(reference, member.flight) for member in self._given.members])

    def names_a_step(self, task_ids: Any) -> bool:
        task_ids = task_ids if isinstance(task_ids, list) else [task_ids]
        if (group := self.step.group.name) in task_ids:
            raise ValueError(
                f"a step can't pull from {group}, its own group; name one like {self.step.graph.nodes[0].task_id!r}"
            )
        return any(self.step.position_of(each) is not None for each in task_ids)

    def pull(self, ti: Any, task_ids: Any, key: str, options: Mapping[str, Any]) -> Any:
        """Answer ``xcom_pull`` as for the item's own map index."""
        if not isinstance(task_ids, str):
            pulled = (ti.xcom_pull(each, key=key, **options) for each in task_ids)
            is_nested = isinstance(options.get("map_indexes"), Iterable)
            return [value for values in pulled for value in values] if is_nested else list(pulled)
        indexes = asked if is_arg_set(asked := options.get("map_indexes", ti.map_index)) else ti.map_index
        if isinstance(indexes, Iterable):
            return [self._pulled(ti, task_ids, key, index, options.get("default")) for index in indexes]
        return self._pulled(ti, task_ids, key, indexes, options.get("default"))

    def members_to_send(self) -> list[Any]:
        """For a worker process, which gets no more than it can ask for."""
        self._note_context()  # Nothing here would know.
        needs = self.step.graph.nodes[self.step.at].needs if self.step.late else ()
        members = []
        for member in self._given.members:
            flight = member.flight
            held = {at: flight.held[at] for at in needs if at in flight.held}
            values = Values(flight.arguments if self.step.late else {}, flight.xcoms.copy(), held)
            members.append(replace(member, flight=values))
        return members

    def _note_context(self) -> None:
        for member in self._given.members:
            if isinstance(member.flight, Flight):
                member.flight.has_context = True

    def _pulled(self, ti: Any, task_id: str, key: str, index: int | None, default: Any) -> Any:
        at = self.step.position_of(task_id)
        assert at is not None
        if index is None or index < 0:
            return default
        if index != ti.map_index:
            raise ValueError(
                f"a step can pull only its own item's XComs from {task_id}, and not those of index {index}; "
                "read all items' in a task after the group"
            )
        self._refuse_value_in_memory(at, key)
        texts = [(member.flight.xcoms[at] or {}).get(key, "null") for member in self._given.members]
        return self._one_or_all([default if text == "null" else codec.decode(text) for text in texts])

    def _refuse_value_in_memory(self, at: int, key: str) -> None:
        step = self.step.group.recipe.group.steps[at]
        is_pushed = key in (self._given.members[0].flight.xcoms[at] or ())
        if at in self.step.in_memory and not is_pushed and (key == RETURN_KEY or step.field("multiple_outputs")):
            raise ValueError(
                f"{step.node.task_id} has do_xcom_push=False, so a step gets its value only as an argument, "
                "or in a list or a dict that is one"
            )

    def _one_or_all(self, values: list[Any]) -> Any:
        if self._given.is_batch and self._is_rendering:
            raise TypeError(
                f"the step {self.step.name} has batch_size, so no one item's value can go into its templates; "
                "make that text in an earlier step, and pass it as an argument"
            )
        return values if self._given.is_batch else values[0]
