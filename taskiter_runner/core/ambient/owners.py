"""Whom the calling code works for, and what that owner has in place of a process of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from taskiter_runner.core.current import CURRENT

_making = threading.Lock()


@dataclass(frozen=True)
class Setting:
    """Something of the process other than a variable, such as its working directory."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]


@dataclass(slots=True, eq=False)
class Job:
    thread: int | None = None
    """The identifier of its thread, while it runs."""
    is_wanted: bool = True


@dataclass(slots=True)
class Own:
    """Made when an owner first needs it. A deferral drops it, as Airflow would go on in another process."""

    variables: dict[bytes, bytes | None] = field(default_factory=dict)
    """Those that differ from the task's. None stands for one that is unset."""
    settings: dict[Setting, Any] = field(default_factory=dict)
    """Those that differed from the task's when its last step ended."""
    values: dict[Any, Any] = field(default_factory=dict)
    """What libraries would keep for the whole process."""
    jobs: set[Job] = field(default_factory=set)
    """Those that it has given to executors, and that have not ended."""
    has_helpers: bool = False
    """Whether it has started a thread or given one work."""
    steps_ended: int = 0
    waited: float = 0.0
    """How many seconds it has waited for other owners, without a wait that is under way."""
    waiting_since: float | None = None


class Owner:
    """An indexed task, a source, or a thread that works for no one item."""

    own: Own | None = None
    name: Any = "a thread that items share"

    def owned(self) -> Own:
        if self.own is None:
            with _making:
                self.own = self.own or Own()
        return self.own


class Work(Owner):
    """What a thread does for whoever started it or gave it a job. It is theirs until their step ends."""

    def __init__(self, giver: Owner | None, *, is_for_the_task: bool = False) -> None:
        self.is_for_the_task = is_for_the_task
        self._giver = giver
        self._step = giver and (giver.owned(), giver.owned().steps_ended)
        if giver:
            giver.owned().has_helpers = True

    @property
    def owner(self) -> Owner | None:
        if (giver := self._giver) and self._step and giver.own is (own := self._step[0]):
            return giver if own.steps_ended == self._step[1] else self
        return None if self.is_for_the_task else self

    def share(self) -> None:
        """From now on, nothing tells whom it works for."""
        self._giver, self.is_for_the_task = None, False


SOURCE: ContextVar[Owner | None] = ContextVar("taskiter_source", default=None)
WORK: ContextVar[Work | None] = ContextVar("taskiter_work", default=None)
"""Set in threads and jobs that are not the package's own."""


def caller() -> Owner | None:
    """None for the task itself and its resources, whose changes are for all."""
    work = WORK.get()
    return work.owner if work else CURRENT.get() or SOURCE.get()


def current_item() -> Any:
    """Like `CURRENT`, but None in a thread that may by now be working for another item."""
    work = WORK.get()
    return None if work and work.owner is work else CURRENT.get()


def is_foreign_thread() -> bool:
    return not threading.current_thread().name.startswith(("MainThread", "taskiter-"))


def is_shared_thread() -> bool:
    """Say whether the caller may be working for any item."""
    if work := WORK.get():
        return work.owner is work
    return caller() is None and is_foreign_thread()
