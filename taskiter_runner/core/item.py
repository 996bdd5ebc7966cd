"""`Item`: the input of one indexed task."""

from __future__ import annotations

import re
from collections.abc import Collection
from hashlib import blake2b
from typing import Any, TypeGuard

import msgspec

Key = str | int
"""Text if it comes from an `ItemPolicy.key`. Otherwise the index of the item that a chain of results began with."""

Origin = tuple[Key, str | None]
"""The key and the label of the item that a value came from."""

LONGEST_KEY = 200
_ALTERED = re.compile(rf"(?s)(?:(?=.*(?:\*\*\*|\ufffd)).*|.{{{LONGEST_KEY - 17}}})~[0-9a-f]{{16}}")


def is_policy_key(key: object) -> TypeGuard[str]:
    """Only such a key stays with an item that moves to another index, and so only it must be unique."""
    return isinstance(key, str)


def is_altered(key: str) -> bool:
    """Say whether it has the form of a key that was masked or cut, which ends in the digest of the whole."""
    return key[-17:-16] == "~" and _ALTERED.fullmatch(key) is not None


def digest_of(key: str) -> str:
    return blake2b(key.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def identity_of(key: str) -> str:
    """It is the same whether or not the key has been masked, which depends on what a try knew by then."""
    return key[-16:] if is_altered(key) else digest_of(key)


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
