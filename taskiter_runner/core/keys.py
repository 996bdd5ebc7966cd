"""An item's key: its name, which stays with it when its index changes."""

from __future__ import annotations

import re
from hashlib import blake2b
from typing import TypeGuard

Key = str | int
"""Text if it comes from an `ItemPolicy.key`. Otherwise the index of the item that a chain of results began with."""

Origin = tuple[Key, str | None]
"""The key and the label of the item that a value came from."""

LONGEST_KEY = 200
SUFFIX_LENGTH = 17
"""A key that was masked or cut ends in a tilde and the digest of the whole."""
_ALTERED = re.compile(rf"(?s)(?:(?=.*(?:\*\*\*|\ufffd)).*|.{{{LONGEST_KEY - SUFFIX_LENGTH}}})~[0-9a-f]{{16}}")


def is_policy_key(key: object) -> TypeGuard[str]:
    """Only such a key stays with an item that moves to another index, and so only it must be unique."""
    return isinstance(key, str)


def is_altered(key: str) -> bool:
    """Say whether it has the form of a key that was masked or cut."""
    return "~" in key and _ALTERED.fullmatch(key) is not None


def digest_of(key: str) -> str:
    return blake2b(key.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def identity_of(key: str) -> str:
    """It is the same whether or not the key has been masked, which depends on what a try knew by then."""
    return key[1 - SUFFIX_LENGTH :] if is_altered(key) else digest_of(key)


def concealed(key: str) -> str:
    """Return it as if all of it were a secret."""
    return f"***~{identity_of(key)}"


def is_key(stored: Key | None, spelt: str) -> bool:
    """Say whether that is the key which someone has spelt, whole or as it is stored."""
    return stored is not None and (
        str(stored) == spelt or (is_altered(str(stored)) and str(stored).endswith(digest_of(spelt)))
    )
