"""The plan, made once, of which parts of the shared arguments each item gets a copy of and which a twin."""

from __future__ import annotations

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from types import GeneratorType
from typing import Any, NoReturn

from taskiter_runner.core.fingerprint import SCALARS
from taskiter_runner.sdk.isolation import copy_on_write, named, read_only
from taskiter_runner.sdk.isolation.clients import Clients
from taskiter_runner.sdk.isolation.copier import COPY, Copier, Copies, own_copy
from taskiter_runner.sdk.isolation.kinds import (
    Kind,
    attributes,
    has_state,
    is_data,
    is_hook,
    is_told_by_identity,
    kind_of,
    parts,
)

MOST_COPIED = 200
"""A part is copied for each item if that takes at most this many values. A larger part inside it counts as one."""

MOST_COPIED_FOR_OPERATORS = 2000
"""They fill in the pod or the job's configuration that they are given, and their user can't make them copy it first."""

_OBJECTS = (Kind.OBJECT, Kind.RECORD)


class SharedValueChanged(RuntimeError):
    pass


class Sharing:
    """
    Once all arguments are added, any thread may use it.

    :param on_refusal: Gets the error before it is raised in the item, which may catch it.
    """

    def __init__(
        self, task_name: str, on_refusal: Callable[[SharedValueChanged], None], plain: named.PlainUses | None = None
    ) -> None:
        self._plain = plain or named.PlainUses()
        self._task_name = task_name
        self._on_refusal = on_refusal
        self._stand_ins: dict[int, Any] = {}
        """What all items get, by the id of the original. For a client, that is itself."""
        self._copiers: dict[int, Callable[[], Any]] = {}
        self.originals: dict[int, Any] = {}
        """By the ids of their twins."""
        self.holders: list[Any] = []
        """The objects, other than data, whose copies may hold twins."""
        self._watched: list[tuple[str, Any, Any]] = []
        """What can be changed unnoticed: the argument's name, the part, and what that held."""
        self._alive: list[Any] = []

    def add(self, name: str, value: Any, own: Collection[int] = (), most_copied: int = MOST_COPIED) -> None:
        """:param own: The ids of parts that each item must have to itself, whatever their size."""
        graph = _Graph(value, own, self._stand_ins, most_copied)
        self._alive.append(value)
        for part in graph.uncopied:
            self._stand_ins[id(part)] = part
            if type(part) is GeneratorType:
                self._copiers[id(part)] = lambda: (self._refuse(name, "read") for _ in "1")
                del self._stand_ins[id(part)]
            elif id(part) in named.objects and not Clients().is_client(part):
                self._watch(name, _Graph(parts(part), (), {}).nodes.values(), part)
        if shared := graph.shared(self._plain.types_in(name)):
            self._make_twins(name, shared)
            self.holders += [part for key, part in graph.nodes.items() if key not in shared and not is_data(type(part))]
        for identity, part in graph.nodes.items():
            if (kind := kind_of(type(part))) in (Kind.ARRAY, Kind.FRAME) and identity not in self._stand_ins:
                cells = parts(part)
                if all(id(cell) in self._stand_ins for cell in cells):
                    make = copy_on_write.array_copier if kind is Kind.ARRAY else copy_on_write.frame_copier
                    self._copiers[identity] = make(self.copy(part, {}) if cells else part)

    def stand_in(self, part: Any) -> Any:
        """For a `Copier` of what has been added."""
        if (copier := self._copiers.get(id(part))) is not None:
            return copier()
        return self._stand_ins.get(id(part), COPY)

    def copy(self, value: Any, copies: Copies) -> Any:
        return Copier(self.stand_in, copies).copy(value)

    def copy_of_item(self, arguments: dict[str, Any], copies: Copies) -> Any:
        """An item may be an object that is also inside a shared argument, and must be found there."""
        return own_copy(arguments, self._twin_if_needed if self.originals else None, copies)

    def check(self) -> None:
        """Raise if a part has been changed in a way that could not be refused, as by ``heapq``."""
        for name, part, before in self._watched:
            if _differs(part, before):
                raise SharedValueChanged(f"{self._complaint(name, 'changed')}. No result of this try is kept")

    def _twin_if_needed(self, part: Any) -> Any:
        return self._stand_ins.get(id(part), COPY) if is_told_by_identity(part) else COPY

    def _make_twins(self, name: str, shared: dict[int, Any]) -> None:
        maker = read_only.ReadOnly(lambda: self._refuse(name, "tried to change"))
        containers = [part for part in shared.values() if kind_of(type(part)) is Kind.CONTAINER]
        twins = {id(part): maker.empty_like(part) for part in containers}
        twins |= {key: maker.array_like(part) for key, part in shared.items() if kind_of(type(part)) is Kind.ARRAY}
        twin_of = Copier(self.stand_in, twins).copy
        for part in containers:
            values = part.values() if isinstance(part, dict) else part
            values = values if SCALARS.issuperset(map(type, values)) else list(map(twin_of, values))
            if isinstance(part, dict):
                values = zip(part if SCALARS.issuperset(map(type, part)) else map(twin_of, part), values, strict=True)
            read_only.fill(twins[id(part)], values)
        for identity, part in shared.items():
            twin = self._stand_ins[identity] = twin_of(part)
            self.originals[id(twin)] = part
            if (is_object := kind_of(type(part)) in _OBJECTS) or type(part) is list:
                self._watch(name, (), twin)
            if is_object:
                maker.guard(twin)
        self._alive.append(maker)

    def _watch(self, name: str, inner: Iterable[Any], outer: Any) -> None:
        for part in (outer, *inner):
            if (kind := kind_of(type(part))) in _OBJECTS or kind is Kind.CONTAINER:
                self._watched.append((name, part, attributes(part) if kind in _OBJECTS else copy.copy(part)))

    def _refuse(self, name: str, what: str) -> NoReturn:
        self._on_refusal(error := SharedValueChanged(self._complaint(name, what)))
        raise SharedValueChanged(*error.args)

    def _complaint(self, name: str, what: str) -> str:
        why, remedy = "it is large, or a global that the task's code uses", "change a copy.deepcopy() of it"
        if what == "read":
            why, remedy = "a generator can't be copied", "pass a list"
        return (
            f"an item of {self._task_name} {what} the argument {name!r}, which all items share because {why}; "
            f"{remedy}, or make it a @resource if the items are meant to share it"
        )


class _Graph:
    """The parts of one value that a copier would copy."""

    def __init__(self, root: Any, own: Collection[int], known: Collection[int], most_copied: int = MOST_COPIED) -> None:
        self._most_copied = most_copied
        self.nodes: dict[int, Any] = {}
        self.uncopied: list[Any] = []
        """Clients and the like."""
        self._inner: dict[int, list[Any]] = {}
        self._large: list[Any] = []
        self._own, self._known, self._clients = own, known, Clients()
        if self._enters(root):
            self._walk(root)

    def shared(self, plain: Collection[type]) -> dict[int, Any]:
        """Return what is in a large part, unless it is or holds something that can't be guarded."""
        shared = {id(part): part for part in self._large}
        holders = defaultdict(list)
        waiting = deque(shared.values())
        while waiting:
            if is_hook(holder := waiting.popleft()):  # It writes to itself as it connects.
                continue
            for part in self._inner.get(id(holder), ()):
                holders[id(part)].append(holder)
                if id(part) not in shared and (id(part) in self.nodes or id(part) in self._own):
                    shared[id(part)] = part
                    waiting.append(part)
        waiting += [
            part
            for key, part in shared.items()
            if key in self._own or type(part) in plain or not read_only.can_guard(part)
        ]
        while waiting:
            if shared.pop(id(part := waiting.popleft()), COPY) is not COPY:
                waiting += holders[id(part)]
        return shared

    def _enters(self, part: Any) -> bool:
        if id(part) in self.nodes or id(part) in self._known or (kind := kind_of(type(part))) is Kind.FIXED:
            return False
        is_code = kind is Kind.FUNCTION and not has_state(part)
        if is_code or (kind is not Kind.CONTAINER and self._clients.is_shared(part)):
            self.uncopied.append(part)
            return False
        self.nodes[id(part)] = part
        return True

    def _walk(self, root: Any) -> None:
        sizes: list[int] = []
        path: list[tuple[Any, Iterator[Any]]] = []

        def enter(part: Any) -> None:
            sizes.append(len(inside := parts(part)))
            if inner := [each for each in inside if type(each) not in SCALARS]:
                self._inner[id(part)] = inner
            path.append((part, iter(inner)))

        enter(root)
        while path:
            if (part := next(filter(self._enters, path[-1][1]), COPY)) is not COPY:
                enter(part)
                continue
            part, size = path.pop()[0], sizes.pop()
            # An object that is the argument itself is often written to by methods that seem only to read.
            is_own = id(part) in self._own or (part is root and kind_of(type(part)) in _OBJECTS)
            if size > self._most_copied and not is_own:
                self._large.append(part)
            elif sizes:
                sizes[-1] += size


def _differs(part: Any, before: Any) -> bool:
    """Members are compared by identity first, so this reads no further unless one has been replaced."""
    try:
        if kind_of(type(part)) is Kind.CONTAINER:
            return bool(part != before)
        now = attributes(part)
        cached = [name for name in now.keys() - before.keys() if hasattr(getattr(type(part), name, None), "__get__")]
        return bool({name: now[name] for name in now if name not in cached} != before)
    except Exception:
        return True
