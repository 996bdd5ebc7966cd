"""`Batch`, the items that one call gets, and `Member`, which stands for one of them wherever an outcome has a task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from taskiter_runner.core.item import Item
from taskiter_runner.items.labels import Labels


class Member(msgspec.Struct, eq=False):
    item: Item
    index: int
    fingerprint: int
    """It is the same in whichever batch the item falls."""
    labels: Labels
    has_followup: bool = False

    @property
    def label(self) -> str | None:
        return self.labels.of(self.item, self)  # type: ignore[arg-type]

    @property
    def label_in_log(self) -> str | None:
        return self.label

    @property
    def name(self) -> str:
        return self.labels.name(self.index, self.label)

    def with_call(self, task: Any, *, has_followup: bool) -> Member:
        """:param has_followup: Whether the callbacks of the call are to follow this member's outcome."""
        return _MemberWithCall(self.item, self.index, self.fingerprint, self.labels, has_followup, task)


class _MemberWithCall(Member):
    """Its context, its operator and its XComs are those of the call."""

    task: Any = None

    @property
    def label(self) -> str | None:
        return self.task.label if self.labels.needs_context else self.labels.of(self.item, self.task)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.task, name)


class Batch(Item):
    """To an indexed task it is an item like any other, with the index and the key of its first member."""

    members: Sequence[Member] = ()

    @classmethod
    def of(cls, members: Sequence[Member]) -> Batch:
        """All must have the same argument names."""
        first, rows = members[0].item, [member.item.arguments for member in members]
        columns = {name: [row[name] for row in rows] for name in first.arguments}
        return cls(first.index, columns, first.literals, first.error, first.key, members=members)
