"""Connections, variables and pulled XComs, shared between items for a few seconds."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Coroutine, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import Any

from airflow.sdk.exceptions import AirflowNotFoundException, AirflowRuntimeError, ErrorType
from asgiref.sync import SyncToAsync, ThreadSensitiveContext

from taskiter_runner.sdk import background
from taskiter_runner.sdk.isolation import private_copy

_MOST_ENTRIES = 1024

_FETCHING = ContextVar("taskiter_fetching", default=False)


@contextmanager
def unshared() -> Iterator[None]:
    """Meanwhile, this thread gets no answer that was fetched earlier."""
    token = _FETCHING.set(True)
    try:
        yield
    finally:
        _FETCHING.reset(token)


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
        self._sync_work = ThreadSensitiveContext()  # type: ignore[no-untyped-call,unused-ignore]

    def get(self, key: Hashable, fetch: Callable[[], Any]) -> Any:
        if self._is_bypassed():
            return fetch()
        lookup, is_new = self._find(key)
        if is_new:
            with self._settling(lookup):
                self._succeed(lookup, fetch())
        background.wait_until_done(lookup)
        return _answer(lookup)

    async def aget(self, key: Hashable, fetch: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        if self._is_bypassed():
            return await fetch()
        lookup, is_new = self._find(key)
        if is_new:  # On another loop: a sync asker may be about to block this one, waiting for the same answer.
            background.on_own_loop(self._afetch(lookup, fetch))
        if not lookup.done():
            await background.until_done(lookup)
        return _answer(lookup)

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)

    def _is_bypassed(self) -> bool:
        # A secrets backend may itself look something up, and must not then wait for its own answer.
        return not self._seconds or _FETCHING.get()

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

    async def _afetch(self, lookup: _Lookup, fetch: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        # Airflow's async lookups use the one thread of ``sync_to_async``, which a sync asker may be blocking too.
        SyncToAsync.thread_sensitive_context.set(self._sync_work)
        with self._settling(lookup):
            self._succeed(lookup, await fetch())

    @contextmanager
    def _settling(self, lookup: _Lookup) -> Iterator[None]:
        token = _FETCHING.set(True)
        try:
            yield
        except BaseException as error:
            lookup.expires = monotonic() + self._seconds if _says_not_found(error) else 0
            lookup.set_exception(error)
        finally:
            _FETCHING.reset(token)

    def _succeed(self, lookup: _Lookup, value: Any) -> None:
        lookup.expires = monotonic() + self._seconds
        lookup.set_result(value)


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
