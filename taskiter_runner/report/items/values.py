"""An item's stored input or result as text for people. Nothing is deserialized, so no user's class is needed."""

from __future__ import annotations

import json
from typing import Any

from taskiter_runner.sdk.masking import is_sensitive, masked
from taskiter_runner.storage.masking import MOST_SHOWN_BYTES

_SEQUENCES = ("builtins.tuple", "builtins.set", "builtins.frozenset")


def as_text(stored: str) -> str:
    """Raises `ValueError` with the reason for which it is not shown."""
    if len(stored) > MOST_SHOWN_BYTES:
        raise ValueError(f"it takes {len(stored) // 1000:,} KB, and at most {MOST_SHOWN_BYTES // 1000} are shown")
    try:
        return masked(json.dumps(_plain(json.loads(stored)), indent=2, ensure_ascii=False), 10 * MOST_SHOWN_BYTES)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if not isinstance(value, dict):
        return value
    if "__classname__" in value and "__data__" in value:
        data = _plain(value["__data__"])
        return data if value["__classname__"] in _SEQUENCES else {str(value["__classname__"]): data}
    return {name: "***" if is_sensitive(name) else _plain(member) for name, member in value.items()}
