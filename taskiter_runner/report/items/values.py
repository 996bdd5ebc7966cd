"""An item's stored input or result as text for people. Nothing is deserialized, so no user's class is needed."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from taskiter_runner.sdk.masking import is_sensitive, masked
from taskiter_runner.storage.codec import unescaped_size
from taskiter_runner.storage.masking import MOST_SHOWN_BYTES

_AS_THEY_ARE = re.compile(
    r"builtins\.(tuple|set|frozenset)|decimal\.Decimal|uuid\.UUID|datetime\.date|pendulum\.date\.Date"
)
_MOMENTS = ("datetime.datetime", "pendulum.datetime.DateTime")


def as_text(stored: str, searched: int | None = None) -> str:
    """
    Raises `ValueError` with the reason for which it is not shown.

    :param searched: How much of it has been searched for secrets, if not all.
    """
    try:
        if (size := unescaped_size(stored)) > MOST_SHOWN_BYTES:
            raise ValueError(f"it takes {size // 1000:,} KB, and at most {MOST_SHOWN_BYTES // 1000} are shown")
        if searched is not None and len(stored) > searched:
            raise ValueError("the release that stored it did not search all of it for secrets")
        return masked(json.dumps(_plain(json.loads(stored)), indent=2, ensure_ascii=False), 10 * MOST_SHOWN_BYTES)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if not isinstance(value, dict):
        return value
    if "__classname__" in value and "__data__" in value:
        return _of_class(str(value["__classname__"]), _plain(value["__data__"]))
    return {name: "***" if _is_hidden(name, member) else _plain(member) for name, member in value.items()}


def _is_hidden(name: str, value: Any) -> bool:
    return is_sensitive(name) and not (name.lower() == "tokens" and isinstance(value, int))


def _of_class(name: str, data: Any) -> Any:
    with suppress(ArithmeticError, LookupError, OSError, TypeError, ValueError):
        if name in _MOMENTS:
            return _moment(data["timestamp"], data["tz"])
        if name == "datetime.timedelta":
            return str(timedelta(seconds=float(data)))
    return data if _AS_THEY_ARE.fullmatch(name) else {name: data}


def _moment(timestamp: float, zone: Any) -> str:
    """One without a zone was stored as the worker's local time, and nothing says which zone that is."""
    given = zone[0] if isinstance(zone, list) else zone
    where: tzinfo = timezone(timedelta(seconds=given)) if isinstance(given, int) else ZoneInfo(given) if given else UTC
    return datetime.fromtimestamp(timestamp, where).isoformat()
