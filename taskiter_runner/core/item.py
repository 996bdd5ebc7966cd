"""`Item`: the input of one indexed task."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Item:
    index: int
    arguments: dict[str, Any]
    """Never changed, and never handed to user code: an attempt gets a copy."""
    literals: Collection[str]
    """The arguments that were written in the Dag file. Only they may be templates."""
    error: BaseException | None = None
    """Why its arguments could not be had."""
