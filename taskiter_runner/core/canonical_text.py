"""
The canonical text of a value, given the outline of each of its parts, in time proportional to the value.

The text is that of the value written out as a tree, so it is the same whether equal parts are one object or several.
A value that refers back to itself, or whose tree is vast, gets a digest of its graph instead. Nothing here recurses.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

# A tree is vast if it is deeper than Python could recurse, or passes one of the sizes mostly by repeating its parts.
_DEEPEST_TREE = 5000
_MOST_PARTS = 2**22
_MOST_CHARACTERS = 2**28
_MOST_REPEATS = 16

_DEEPEST = 1_000_000
"""Past this, a value is taken to make new parts for ever."""
_MOST_ROUNDS = 32
"""How far to look for a difference between two members of a set."""


class Outline(NamedTuple):
    """One level of a value's text. A member is a value, or the outline of something that is no object of its own."""

    opening: str
    members: Sequence[Any]
    closing: str = ""
    separator: str = ","
    is_ordered: bool = True

    def filled(self, texts: Iterable[str]) -> str:
        return self.opening + self.separator.join(texts if self.is_ordered else sorted(texts)) + self.closing


class _Part:
    __slots__ = ("characters", "depth", "members", "outline", "parts", "reaches_a_cycle", "text", "uses", "value")

    def __init__(self, value: Any, outline: Outline) -> None:
        self.value = value  # Alive, for its id's sake.
        self.outline = outline
        self.members: list[_Part | str] = []
        self.reaches_a_cycle = True  # Until it is measured: a member that meets it before then closes one.
        self.uses = self.depth = 0
        self.parts = self.characters = 0.0  # Of its tree. They overflow to infinity, where an int would grow.
        self.text = ""

    def measure(self) -> None:
        depth, parts, characters, reaches_a_cycle = 0, 1.0, float(len(self.outline.opening)), False
        for member in self.members:
            if isinstance(member, str):
                parts += 1
                characters += len(member) + 1
            else:
                depth = max(depth, member.depth)
                parts += member.parts
                characters += member.characters + 1
                reaches_a_cycle |= member.reaches_a_cycle
        self.depth, self.parts, self.characters, self.reaches_a_cycle = depth + 1, parts, characters, reaches_a_cycle

    def inner(self) -> list[_Part]:
        return [member for member in self.members if not isinstance(member, str)]

    def filled(self) -> str:
        return self.outline.filled([each if isinstance(each, str) else each.text for each in self.members])


def text_of(value: Any, outline_of: Callable[[Any], Outline | str]) -> str:
    """:param outline_of: Gives a value's whole text, or its outline. It gives an object's outline once."""
    if isinstance(outline := outline_of(value), str):
        return outline
    parts = _members_first(_Part(value, outline), outline_of)
    root = parts[-1]
    if not root.reaches_a_cycle and not _is_vast(root, parts):
        return _as_tree(parts)
    for part in parts:
        if not part.reaches_a_cycle:
            part.text = f"#{_digest(part.filled())}"
    return f"graph({_digest_of_cycles(root, parts) if root.reaches_a_cycle else root.text})"


def _members_first(root: _Part, outline_of: Callable[[Any], Outline | str]) -> list[_Part]:
    known = {id(root.value): root}
    finished = []
    path = [(root, iter(root.outline.members))]
    while path:
        part, values = path[-1]
        for value in values:
            if (member := known.get(id(value))) is None:
                outline = value if type(value) is Outline else outline_of(value)
                if isinstance(outline, str):
                    part.members.append(outline)
                    continue
                member = known[id(value)] = _Part(value, outline)
                path.append((member, iter(outline.members)))
            part.members.append(member)
            member.uses += 1
            if path[-1][0] is not part:
                break
        else:
            part.measure()
            finished.append(path.pop()[0])
        if len(path) > _DEEPEST:
            raise RecursionError(f"it is nested more than {_DEEPEST:,} deep")
    return finished


def _is_vast(root: _Part, parts: list[_Part]) -> bool:
    if root.depth > _DEEPEST_TREE:
        return True
    if root.parts <= _MOST_PARTS and root.characters <= _MOST_CHARACTERS:
        return False
    size = sum(len(each) + 1 if isinstance(each, str) else 1 for part in parts for each in part.members)
    return root.characters > _MOST_REPEATS * (size + sum(len(part.outline.opening) for part in parts))


def _as_tree(parts: list[_Part]) -> str:
    for part in parts:
        part.text = part.filled()
        for member in part.inner():
            member.uses -= 1
            if not member.uses:
                member.text = ""
    return parts[-1].text


def _digest_of_cycles(root: _Part, parts: list[_Part]) -> str:
    """Number the parts that reach a cycle in an order that only the graph decides, and list each with its members."""
    cyclic = [part for part in parts if part.reaches_a_cycle]
    numbers = _numbered(root, cyclic)
    for part, number in numbers.items():
        part.text = f"@{number}"
    return _digest("\n".join(part.filled() for part in numbers))


def _numbered(root: _Part, cyclic: list[_Part]) -> dict[_Part, int]:
    """
    Go breadth first, taking the members of a set or a dict in the order of their looks.

    Where some look alike, they wait until nothing else is left, and are then told apart by what they refer to. Any that
    still look alike are nearly always interchangeable. If not, equal values may differ in their digests; different
    values never share one.
    """
    for part in cyclic:
        part.text = "@"
    looks = {part: _digest(part.filled()) for part in cyclic}
    numbers = {root: 0}
    ready, tied = deque([root]), deque[_Part]()
    is_refined = False
    while ready or tied:
        if not ready and not is_refined:
            looks, is_refined = _refined(looks, numbers), True
        may_wait = bool(ready)
        part = (ready or tied).popleft()
        new = [member for member in part.inner() if member.reaches_a_cycle and member not in numbers]
        if not part.outline.is_ordered:
            if may_wait and len({looks[member] for member in new}) < len(new):
                tied.append(part)
                continue
            new.sort(key=looks.__getitem__)
        for member in new:
            if member not in numbers:
                numbers[member] = len(numbers)
                ready.append(member)
    return numbers


def _refined(looks: dict[_Part, str], numbers: dict[_Part, int]) -> dict[_Part, str]:
    """Mix into each look those of its members and of its holders, for as long as that tells more parts apart."""
    for part, number in numbers.items():
        part.text = f"@{number}"
    looks = {part: look for part, look in looks.items() if part not in numbers}
    for _ in range(_MOST_ROUNDS):
        holders: dict[_Part, list[str]] = {part: [] for part in looks}
        for part, look in looks.items():
            part.text = f"#{look}"
        for part in (*numbers, *looks):
            for position, member in enumerate(part.inner()):
                if member in holders:
                    holders[member].append(f"{part.text} {position if part.outline.is_ordered else ''}")
        before, looks = looks, {part: _digest(f"{part.text}{part.filled()}{sorted(holders[part])}") for part in looks}
        if len(set(looks.values())) == len(set(before.values())):
            break
    return looks


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=16).hexdigest()
