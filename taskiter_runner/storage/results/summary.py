"""The manifest that a share of a spread task leaves for the collector."""

from __future__ import annotations

from typing import Any

import msgspec

from taskiter_runner.core.extent import Packed
from taskiter_runner.storage.legacy import results as legacy
from taskiter_runner.storage.results.format import VERSION, Handle, Link
from taskiter_runner.storage.xcom_access import XComOwner

SUMMARY_FIELDS = ("version", "number", "try_number", "map_index")
"""These stay readable when the rest is packed."""


class Identity(msgspec.Struct, frozen=True):
    input: str
    """A digest of literal items, the upstream values that the task takes, and the revision. Shares must agree on it."""
    arguments: str
    """One of literal partial arguments and params. They must agree on that too."""
    parts: dict[str, str] | None = None
    """The same and the default arguments, by what a message calls each, if that is known."""


class Summary(msgspec.Struct):
    version: int
    number: int
    across: int
    total: int
    """How many items the whole input had."""
    start: int
    stop: int
    identity: Identity
    skipped: int
    failed: int
    result: Handle
    pushed: dict[str, list[Link]]
    assets: dict[str, Any]
    try_number: int | None = None
    map_index: int | None = None
    skipped_steps: list[str] = []
    succeeded_steps: list[str] = []
    own: Packed | None = None
    """Which of the indexes from ``start`` to ``stop`` are its own, if not all."""


def read_summary(stored: Any, owner: XComOwner) -> Summary:
    """Raises `ValueError`."""
    version = stored.get("version") if isinstance(stored, dict) else None
    if version != VERSION and version not in legacy.VERSIONS:
        raise ValueError("it is missing, or of a format version that this worker's airflow-taskiter does not know")
    try:
        whole = owner.whole(stored)
        return msgspec.convert(whole if version == VERSION else legacy.upgraded_summary(whole), Summary)
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"it is damaged: {error}") from None
