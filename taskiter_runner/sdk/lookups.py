"""Connections, variables and pulled XComs, shared between items for a few seconds."""

from __future__ import annotations

import asyncio
import copy
import threading
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import Future
from contextvars import copy_context
from time import monotonic
from typing import Any

from airflow.sdk.exceptions import AirflowNotFoundException, AirflowRuntimeError, ErrorType
from asgiref.sync import ThreadSensitiveContext

from taskiter_runner.sdk.isolation import private_copy

_MOST_ENTRIES = 1024


class _Lookup(Future[Any]):
    expires = float("inf")
    """On the monotonic clock. A lookup in flight is shared however long it takes."""


class Lookups:
    """Any thread or loop may call any method. Concurrent askers share one request, and each gets its own copy."""

    def __init__(self, seconds: float) -> None:
        self.masked: set[str] = set()
        """The secrets that both this process and the supervisor mask already."""
        self._seconds = seconds
        self._entries: dict[Hashable, _Lookup] = {}
        self._lock = threading.Lock()
        self._fetching = threading.local()

    def get(self, key: Hashable, fetch: Callable[[], Any]) -> Any:
        if self._is_bypassed():
            return fetch()
        lookup, is_new = self._find(key)
        if is_new:
            self._fetch(lookup, fetch)
        return _answer(lookup)

    async def aget(self, key: Hashable, fetch: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        if self._is_bypassed():
            return await fetch()
        lookup, is_new = self._find(key)
        if is_new:  # On another loop: a sync asker may be about to block this one, waiting for the same answer.
            work = (self._fetch, lookup, lambda: asyncio.run(_apart(fetch)))
            threading.Thread(target=copy_context().run, args=work, name="taskiter-lookup", daemon=True).start()
        if not lookup.done():
            answered = asyncio.wrap_future(lookup)
            answered.add_done_callback(lambda done: done.cancelled() or done.exception())
            await asyncio.wait([answered])
        return _answer(lookup)

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def _is_bypassed(self) -> bool:
        # A secrets backend may itself look something up, and must not then wait for its own answer.
        return not self._seconds or getattr(self._fetching, "now", False)

    def _find(self, key: Hashable) -> tuple[_Lookup, bool]:
        with self._lock:
            lookup = self._entries.get(key)
            if lookup is not None and monotonic() < lookup.expires:
                return lookup, False
            self._entries.pop(key, None)
            if len(self._entries) >= _MOST_ENTRIES:
                del self._entries[next(iter(self._entries))]
            self._entries[key] = lookup = _Lookup()
            lookup.set_running_or_notify_cancel()  # So that one asker's cancellation does not reach the others.
            return lookup, True

    def _fetch(self, lookup: _Lookup, fetch: Callable[[], Any]) -> None:
        self._fetching.now = True
        try:
            value = fetch()
        except BaseException as error:
            lookup.expires = monotonic() + self._seconds if _says_not_found(error) else 0
            lookup.set_exception(error)
        else:
            lookup.expires = monotonic() + self._seconds
            lookup.set_result(value)
        finally:
            self._fetching.now = False


async def _apart(fetch: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
    """Airflow's async lookups use the one thread of ``sync_to_async``, which a sync asker may be blocking too."""
    async with ThreadSensitiveContext():
        return await fetch()


def _answer(lookup: _Lookup) -> Any:
    if (error := lookup.exception()) is None:
        return private_copy(lookup.result())
    if isinstance(error, AirflowRuntimeError):
        raise AirflowRuntimeError(error.error)
    raise copy.copy(error) if _says_not_found(error) else error  # A new one, or its traceback would grow with each use.


def _says_not_found(error: BaseException) -> bool:
    if isinstance(error, AirflowRuntimeError):
        return error.error.error == ErrorType.VARIABLE_NOT_FOUND
    return isinstance(error, AirflowNotFoundException)
