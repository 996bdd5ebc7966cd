"""The steps of an iterated task group as plain data, and what Airflow's trigger rules make of them for one item."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from taskiter_runner.core.outcome_block import FAILED, SKIPPED, SUCCESS, UPSTREAM_FAILED

RETURN_KEY = "return_value"
SKIP_KEY = "skipmixin_key"
"""Under which a branch or a short circuit names the tasks that follow it, or that are skipped."""
PARTS_KEY = "taskiter.parts"
"""Under which a step that iterates, and has not succeeded, keeps what its finished calls gave."""
SKIPPED_WITH_ANY_PARENT = ("all_success", "none_skipped", "all_done_min_one_success")
WAIT, RUN = 0, -1
_STEP_KEY = "step:"


@dataclass(frozen=True, slots=True)
class Node:
    """One step. It names others by their positions in the graph."""

    name: str
    task_id: str
    parents: tuple[int, ...] = ()
    children: tuple[int, ...] = ()
    rule: str = "all_success"
    outside: int = 0
    """How many upstream tasks it has outside the group. They have succeeded."""
    needs: tuple[int, ...] = ()
    """The steps whose values it takes, and that hand those on in memory."""
    readers: tuple[int, ...] = ()
    """The other way round."""
    only_follows: bool = False
    """Whether it has a parent whose value it does not take."""
    only_child: int | None = None
    """If it has one child, which waits for nothing but its success."""
    key_prefix: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "key_prefix", step_key(self.name, ""))

    @property
    def may_follow_a_failure(self) -> bool:
        return self.rule not in ("all_success", "all_skipped", "none_failed", "none_failed_min_one_success")

    def verdict(self, states: Sequence[int]) -> int:
        """
        Return `RUN`, `WAIT`, or the state that it ends in without running.

        It starts as soon as its rule allows. But it is ruled out only once all its parents have ended, so that the
        order in which they end can't hide a failure behind a skip.
        """
        rule = self.rule
        for parent in self.parents:
            if states[parent] != SUCCESS or rule != "all_success":
                break
        else:  # The rule of a step with no parent was that of the whole task.
            return RUN
        if rule == "always":
            return RUN
        seen = [states[parent] for parent in self.parents]
        success, skipped, failed = seen.count(SUCCESS) + self.outside, seen.count(SKIPPED), seen.count(FAILED)
        any_failed = failed + seen.count(UPSTREAM_FAILED)
        if {"one_success": success, "one_failed": any_failed, "one_done": success + failed}.get(rule):
            return RUN
        return WAIT if WAIT in seen else _once_all_have_ended(rule, success, skipped, any_failed)


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]
    """Each comes after its parents."""
    result: int | None = None
    """The step whose value is the item's."""
    taken_outside: tuple[int, ...] = ()

    @property
    def leaves(self) -> list[int]:
        return [at for at, node in enumerate(self.nodes) if not node.children]

    def after(self, at: int) -> list[int]:
        """Return the steps that come after one, however far."""
        found = {at}
        for later in range(at + 1, len(self.nodes)):
            found |= set() if found.isdisjoint(self.nodes[later].parents) else {later}
        return sorted(found - {at})

    @property
    def ends(self) -> list[int]:
        """The steps whose failure is the item's. That of any other is, only if a trigger rule passes it on."""
        return sorted({*self.leaves, *self.taken_outside, *([] if self.result is None else [self.result])})


def step_key(step: str, key: str) -> str:
    """Return the XCom key under which the iterated task has one of a step's."""
    return f"{_STEP_KEY}{step}:{key}"


def split_key(key: str) -> tuple[str | None, str]:
    """The other way round. The step is None for a key of the step that gives the result."""
    step, colon, own = key.removeprefix(_STEP_KEY).partition(":")
    return (step, own) if colon and key.startswith(_STEP_KEY) else (None, key)


def _once_all_have_ended(rule: str, success: int, skipped: int, failed: int) -> int:
    match rule:
        case "all_success":
            return UPSTREAM_FAILED if failed else SKIPPED if skipped else RUN
        case "all_failed":
            return SKIPPED if success or skipped else RUN
        case "one_success":
            return UPSTREAM_FAILED if failed else SKIPPED
        case "one_failed" | "one_done":
            return SKIPPED
        case "none_failed":
            return UPSTREAM_FAILED if failed else RUN
        case "none_failed_min_one_success":
            return UPSTREAM_FAILED if failed else RUN if success else SKIPPED
        case "none_skipped":
            return SKIPPED if skipped else RUN
        case "all_skipped":
            return SKIPPED if success or failed else RUN
        case "all_done_min_one_success":
            return SKIPPED if skipped else RUN if success else UPSTREAM_FAILED
        case "all_done" | "all_done_setup_success":
            return RUN
    raise ValueError(f"a step can't have the trigger rule {rule!r}")
