"""Which XCom keys Airflow takes. An item's pushes are sent long after it has ended, so they are checked beforehand."""

from __future__ import annotations

from functools import lru_cache

import httpx

_LONGEST = 512
_ROUTE = "http://api/xcoms/dag/run/task/"


def check_key(key: object) -> None:
    if not isinstance(key, str) or not key:
        raise TypeError(f"an XCom's key must be a string that is not empty, not {key!r}")
    if fault := _fault(key):
        raise ValueError(f"Airflow can't store the XCom key {key[:60]!a}: {fault}; use another key")


@lru_cache(maxsize=256)
def _fault(key: str) -> str | None:
    if len(key) > _LONGEST:
        return f"it has {len(key):,} characters, and the limit is {_LONGEST}"
    try:
        url = httpx.URL(_ROUTE + key)  # The SDK puts the key into the request's address as it is.
    except (httpx.InvalidURL, UnicodeError):
        return "it holds a character that can't be printed"
    route = httpx.URL(_ROUTE).path
    if not url.path.startswith(route) or url.path == route or "\0" in url.path:
        return "nothing usable is left of it in the address of a request"
    return None
