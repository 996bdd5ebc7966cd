"""
Which requests may be served at the same time, with no I/O.

A request starts when every earlier request that it conflicts with has finished. Two requests conflict if one of them
writes and they touch the same thing. What a request touches is a path, which covers every path that it begins: the
empty path is everything.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from taskiter_comms import handshake

T = TypeVar("T")


class Kind(Enum):
    READ = auto()
    WRITE = auto()
    ENDING = auto()
    """A terminal state. It writes everything."""
    LOCAL = auto()
    """Changes the supervisor itself and calls no API: served at once, on the supervisor's own thread."""
    UNKNOWN = auto()
    """Not in the table. It is taken to write everything, and is served on the supervisor's own thread."""


# A row is a kind, the first step of the path, the fields that make up the rest, and the request types.
# XCom paths leave out the run and the map index, since reads span both. Asset paths leave out the asset, which has
# two spellings.
_ROWS: tuple[tuple[Kind, str, str, str], ...] = (
    (Kind.READ, "xcom", "dag_id task_id key", "GetXCom GetXComCount GetXComSequenceItem GetXComSequenceSlice"),
    (Kind.WRITE, "xcom", "dag_id task_id key", "SetXCom DeleteXCom"),
    (Kind.READ, "variable", "key", "GetVariable"),
    (Kind.READ, "variable", "", "GetVariableKeys"),
    (Kind.WRITE, "variable", "key", "PutVariable DeleteVariable"),
    (Kind.READ, "task state", "key", "GetTaskStateStore"),
    (Kind.WRITE, "task state", "key", "SetTaskStateStore DeleteTaskStateStore"),
    (Kind.WRITE, "task state", "", "ClearTaskStateStore"),
    (Kind.READ, "asset state", "key", "GetAssetStateStoreByName GetAssetStateStoreByUri"),
    (Kind.WRITE, "asset state", "key", "SetAssetStateStoreByName SetAssetStateStoreByUri"),
    (Kind.WRITE, "asset state", "key", "DeleteAssetStateStoreByName DeleteAssetStateStoreByUri"),
    (Kind.WRITE, "asset state", "", "ClearAssetStateStoreByName ClearAssetStateStoreByUri"),
    (Kind.READ, "runs", "dag_id run_id", "GetDagRun GetDagRunState GetTaskBreadcrumbs"),
    (Kind.READ, "runs", "dag_id", "GetDRCount GetPreviousDagRun GetPreviousTI GetTaskStates GetTICount"),
    (Kind.READ, "runs", "", "GetPrevSuccessfulDagRun"),
    (Kind.WRITE, "runs", "dag_id run_id", "TriggerDagRun"),
    (Kind.WRITE, "runs", "", "SkipDownstreamTasks UpdateDagRunNote"),
    (Kind.WRITE, "task instance", "", "SetRenderedFields SetRenderedMapIndex CreateHITLDetailPayload"),
    (Kind.READ, "read-only", "", "GetConnection GetDag GetTaskRescheduleStartDate ValidateInletsAndOutlets"),
    (Kind.READ, "read-only", "", "GetAssetByName GetAssetByUri GetAssetsByAlias"),
    (Kind.READ, "read-only", "", "GetAssetEventByAsset GetAssetEventByAssetAlias"),
    (Kind.ENDING, "", "", "SucceedTask TaskState RetryTask DeferTask RescheduleTask AwaitInputTask"),
    (Kind.LOCAL, "", "", f"MaskSecret ResendLoggingFD SetExecutionTimeout {handshake.LAST_WORDS} {handshake.PULSE}"),
)
_RULES = {
    name: (kind, [root] if root else [], fields.split())
    for kind, root, fields, names in _ROWS
    for name in names.split()
}


@dataclass(frozen=True)
class Access:
    kind: Kind
    path: tuple[object, ...] = ()

    @classmethod
    def of(cls, body: Mapping[str, Any] | None) -> Access:
        name = body.get("type") if body else None
        if body is None or not isinstance(name, str) or name not in _RULES:
            return cls(Kind.UNKNOWN)
        kind, root, fields = _RULES[name]
        return cls(kind, (*root, *map(body.get, fields)))

    def conflicts_with(self, other: Access) -> bool:
        if self.kind is other.kind is Kind.READ:
            return False
        return all(ours == theirs for ours, theirs in zip(self.path, other.path, strict=False))


@dataclass(eq=False)
class Turn(Generic[T]):
    """A request's place in the order."""

    request: T
    access: Access
    waits_for: int = 0


class Order(Generic[T]):
    """The unfinished requests, oldest first. For one thread."""

    def __init__(self) -> None:
        self._followers: dict[Turn[T], list[Turn[T]]] = {}

    def __iter__(self) -> Iterator[Turn[T]]:
        return iter(self._followers)

    def add(self, request: T, access: Access) -> Turn[T]:
        """Take a request and return its turn, which may start now if it waits for none."""
        turn = Turn(request, access)
        for earlier, followers in self._followers.items():
            if access.conflicts_with(earlier.access):
                followers.append(turn)
                turn.waits_for += 1
        self._followers[turn] = []
        return turn

    def finish(self, turn: Turn[T]) -> list[Turn[T]]:
        """Take a request out, served or not, and return those that may start now. A second time does nothing."""
        followers = self._followers.pop(turn, [])
        for follower in followers:
            follower.waits_for -= 1
        return [follower for follower in followers if not follower.waits_for and follower in self._followers]
