"""
How a rerun is asked for: by values in the task state store, written through REST before the task is cleared.

A task that has finished has no checkpoint any more, and its next try can't count on its XComs. So the request then
comes with a copy of them. The try that takes a request over removes all of this. docs/formats.md describes it.
"""

from __future__ import annotations

from typing import Any

import msgspec

from taskiter_runner.storage.results.format import Account

VERSION = 1
PENDING_KEY = "taskiter.rerun"
MOST_BYTES = 60_000
"""By default REST refuses a state value above 64 KB."""


class Pending(msgspec.Struct):
    """A task can't list its keys, so this names the requests. Each is stored, in pieces if need be, under its key."""

    version: int
    keys: list[str]


class Request(msgspec.Struct, kw_only=True):
    version: int
    failed: bool = False
    indexes: list[tuple[int, int]] = []
    """Runs of (first index, count), for the items that have no key from an ``ItemPolicy.key``."""
    keys: list[str] = []
    account: Account
    """The one in which the items were chosen."""
    copied: list[str]
    """The keys of the XComs that hold its notes, and if it `is_finished`, all its other pages."""


def request_key(token: str) -> str:
    return f"{PENDING_KEY}.{token}"


def copy_key(xcom_key: str) -> str:
    """Return where the `copy_of` an XCom is stored, in pieces if need be."""
    return f"taskiter.copy.{xcom_key}.of"


def copy_of(stored: Any) -> dict[str, Any]:
    """:param stored: What the database holds, which may be an XCom backend's reference."""
    return {"stored": stored}
