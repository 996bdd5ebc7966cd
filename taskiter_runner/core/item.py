"""`Item`: the input of one indexed task."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, TypeGuard

import msgspec

Key = str | int
"""Text if it comes from an `ItemPolicy.key`. Otherwise the index of the item that a chain of results began with."""

Origin = tuple[Key, str | None]
"""The key and the label of the item that a value came from."""


def is_policy_key(key: object) -> TypeGuard[str]:
    """Only such a key stays with an item that moves to another index, and so only it must be unique."""
    return isinstance(key, str)


def identity_of(key: str) -> str:
    return key


class Item(msgspec.Struct, gc=False):
    """Thousands wait at a time, so the garbage collector is spared them. Nothing in one may refer back to it."""

    index: int
    arguments: dict[str, Any]
    """Never changed, and never handed to user code: an attempt gets a copy."""
    literals: Collection[str]
    """The arguments that were written in the Dag file. Only they may be templates."""
    error: BaseException | None = None
    """Why its arguments could not be had."""
    key: Key | None = None
    """None if its index is all that names it."""
    label: str | None = None
    """That of the item which it came from."""
    earlier: int | None = None
    """For an item that its source no longer gives: the entry under which the checkpoint knows it."""
    state_name: str | None = None
    """In a worker process, what its keys in the task state store begin with."""
