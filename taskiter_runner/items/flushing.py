"""
Whether a resource holds the items' work until its teardown, as a connection that commits there does.

- An object may if it has a ``commit``, a ``flush`` or asyncpg's transactions, unless it says that none is open.
  So may a CSV writer. ``@resource(buffered=...)`` settles it for any object.
- That work is lost if the teardown is skipped, if the transaction is aborted or rolled back, or if a failed item or
  source has ended it.
- A teardown that raises may have lost work in any object, except in a broken one that is known to have held none.
- A set-up that empties a file has lost the work of earlier tries.
"""

from __future__ import annotations

import dataclasses
import inspect
import logging
import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

from taskiter_runner.core.callables import is_a
from taskiter_runner.core.connection_errors import is_connection_error, sqlstate_of
from taskiter_runner.core.errors import with_causes
from taskiter_runner.core.outcome import Flush
from taskiter_runner.items.transactions import Ending, Watch
from taskiter_runner.items.truncation import OutputEmptied, Truncations

log = logging.getLogger("taskiter")

Status = Literal["idle", "pending", "aborted"]

_PENDING, _FLUSHED, _LOST, _FAILED, _EMPTIED = b"+", b"-", b"!", b"x", b"0"
_ACTIVE, _IN_ERROR = 1, 3
"""Transaction states of libpq."""
_REFUSED_AS_ABORTED = "25P02"


class Journal:
    """What has become of the work in one try's resources. Any thread, and any process forked from here, may write."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("ab+", buffering=0, prefix="taskiter-")  # noqa: SIM115 - It goes with this.

    def write(self, event: bytes) -> None:
        os.write(self._file.fileno(), event)

    def verdict(self) -> Flush:
        events = os.pread(number := self._file.fileno(), os.fstat(number).st_size, 0)
        if _EMPTIED in events:
            return "emptied"
        if _FAILED in events:
            return "failed"
        return "missed" if _LOST in events or events.count(_PENDING) != events.count(_FLUSHED) else "done"


class Buffer:
    """One open resource, as a context manager around its whole life. Any thread may use it."""

    def __init__(self, journal: Journal, buffered: bool | None, *, is_shared: bool = False) -> None:
        self._journal = journal
        self._buffered = buffered
        self._probes: list[Callable[[], Status]] = []
        self._lock = threading.Lock()
        self._is_used = self._is_pending = self._has_served = self._is_aborted = False
        self._users: set[Hashable] = set()
        """The indexes of the items that have got it and not ended, as after a timeout or a stop."""
        self._committed: set[Hashable] = set()
        """The ids of the connections that have been seen to commit since an item last ended."""
        self._unwrapped: list[Any] = []
        """The connections that are written in C."""
        self._watches: dict[Hashable, list[Watch]] = {}
        self._is_shared = is_shared
        self._has_been_pending = False
        self._is_bare_client: Callable[[], bool] = lambda: False
        self.is_broken = False
        """Whether an item may have left it unfit for the next."""

    def __enter__(self) -> Buffer:
        return self

    @contextmanager
    def guarding_files(self) -> Iterator[None]:
        """Around its set-up, in a try that keeps outcomes. Raises if that empties a file."""
        if self._buffered is False:
            yield
            return
        truncations = Truncations()
        try:
            with truncations.watching():
                yield
        except BaseException as error:
            if path := truncations.emptied(has_failed=True):
                self._journal.write(_EMPTIED)
                error.add_note(f"Before that, {OutputEmptied(path)}")
            raise
        if path := truncations.emptied(has_failed=False):
            self._journal.write(_EMPTIED)
            raise OutputEmptied(path)

    def hold(self, value: Any) -> None:
        """With what it has yielded."""
        if self._buffered:
            self._probes = [lambda: "pending"]
        elif self._buffered is None:
            parts = [part for part in _parts(value) if _may_buffer(part)]
            self._probes = [partial(status_of, part) for part in parts]
            for part in parts:
                self._watch_endings(part)
            if hasattr(type(value), "close") and not hasattr(type(value), "write"):
                at_first = _collected_by(value)
                self._is_bare_client = lambda: _collected_by(value) == at_first

    def before_item(self, user: Hashable) -> None:
        self._is_used = True
        self._users.add(user)
        # Where threads share it, another item may leave work in it while this one runs.
        may_get_work = self._is_shared and (self._has_been_pending or not self._has_served)
        if self._unwrapped and (self._is_pending or may_get_work):
            self._end_watches(user)
            self._watches[user] = [
                Watch(each, partial(_is_idle, each), partial(self._hear, each)) for each in self._unwrapped
            ]

    def after_item(self, user: Hashable, failure: BaseException | None) -> bool:
        """Say whether it may hold the work of an item that has just ended."""
        self._end_watches(user)
        self._users.discard(user)
        self._has_served |= failure is None
        return self.look(failure)

    def look(self, failure: BaseException | None) -> bool:
        """After an item or a source has used it. Say whether it may hold work."""
        has_failed = failure is not None
        if not self._probes:
            return False
        with self._lock:
            status = self._status()
            if self._is_aborted and (self._is_pending or _is_refused_as_aborted(failure)):
                self._journal.write(_LOST)
            if self._is_pending and (status == "aborted" or (status == "idle" and has_failed)):
                self._journal.write(_LOST)
            if (is_pending := status != "idle") != self._is_pending and not (is_pending and has_failed):
                self._journal.write(_PENDING if is_pending else _FLUSHED)
                self._is_pending = is_pending
                self._has_been_pending = True
            self._is_aborted = status == "aborted"
            # With work lost the task fails anyway, and what a new one committed would be done twice by the retry.
            self.is_broken |= self._is_aborted and not self._is_pending
            self._committed.clear()
            return is_pending

    def _is_harmless(self, of_teardown: BaseException) -> bool:
        """Say whether that error is only what a dead connection raises, with nothing in it to lose."""
        if not self.is_broken or self._is_pending or self._users:
            return False
        if self._probes or self._buffered is False or not self._has_served:
            return True
        return is_connection_error(of_teardown) and self._is_bare_client()

    def before_teardown(self) -> None:
        """The commit of an aborted transaction is a rollback, and raises nothing."""
        if self._is_pending and self._status() in (("aborted", "idle") if self._users else ("aborted",)):
            self._journal.write(_LOST)

    def excuse(self) -> None:
        """Its teardown may fail for being on another thread, which costs nothing if it is known to hold nothing."""
        self._is_used = self._is_used and (self._is_pending or not self._probes)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        with self._lock:
            is_harmless = error is not None and self._is_harmless(error)
            if error is not None and self._is_used and self._buffered is not False and not is_harmless:
                self._journal.write(_FAILED)
            elif self._is_pending:
                self._journal.write(_FLUSHED)
            # An item that a timeout has left behind may yet end.
            self._probes, self._is_pending = self._probes and [lambda: "aborted"], False
            self._is_bare_client = lambda: False
        if is_harmless:
            log.info("A resource whose connection was broken raised as it was closed: %s", type(error).__name__)
        elif error is not None and self.is_broken:
            error.add_note("Its connection was broken. If it holds no work of the items, use @resource(buffered=False)")
        return is_harmless

    def _watch_endings(self, connection: Any) -> None:
        """Afterwards, a rollback looks like a commit."""

        def end(name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self._check_ending(connection, name)
            result = method(*args, **kwargs)
            if name == "commit":
                self._committed.add(id(connection))
            return result

        with suppress(Exception):
            methods = {name: getattr(connection, name) for name in ("commit", "rollback")}
            if hasattr(connection, "__dict__"):
                vars(connection).update({name: _as_method(partial(end, name, each)) for name, each in methods.items()})
            else:
                self._unwrapped.append(connection)

    def _check_ending(self, connection: Any, ending: str) -> None:
        if self._is_pending and self._users and id(connection) not in self._committed:
            discards = ending == "rollback" and status_of(connection, if_silent="idle") != "idle"
            if discards or ending == "undone" or status_of(connection) == "aborted":
                self._journal.write(_LOST)

    def _hear(self, connection: Any, ending: Ending) -> None:
        self._check_ending(connection, ending)
        if ending == "commit":
            self._committed.add(id(connection))

    def _end_watches(self, user: Hashable) -> None:
        for watch in self._watches.pop(user, ()):
            watch.end()

    def _status(self) -> Status:
        found = {probe() for probe in self._probes}
        return "aborted" if "aborted" in found else "pending" if "pending" in found else "idle"


def status_of(connection: Any, *, if_silent: Status = "pending") -> Status:
    """It makes no request. An object that says nothing, or raises, is taken to hold work."""
    with suppress(Exception):
        autocommits = getattr(connection, "autocommit", None) is True
        if isinstance(state := getattr(getattr(connection, "info", None), "transaction_status", None), int):
            is_idle = not state or (state == _ACTIVE and autocommits)  # psycopg
            return "idle" if is_idle else "aborted" if state >= _IN_ERROR else "pending"
        # SQLite, SQLAlchemy and MySQL's connector; Oracle; asyncpg
        for name in ("in_transaction", "transaction_in_progress", "is_in_transaction"):
            found = getattr(connection, name, None)
            if isinstance(found := found() if inspect.isroutine(found) else found, bool):
                return "pending" if found else "idle"
        if isinstance(flags := getattr(connection, "server_status", None), int):  # PyMySQL
            return "pending" if flags & 1 else "idle"
        if autocommits:
            return "idle"
    return if_silent


def _is_idle(connection: Any) -> bool:
    return status_of(connection) == "idle"


def _is_refused_as_aborted(failure: BaseException | None) -> bool:
    return failure is not None and _REFUSED_AS_ABORTED in map(sqlstate_of, with_causes(failure))


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    """So that `_may_buffer` still knows it, if another resource yields the same object."""
    return lambda *args, **kwargs: function(*args, **kwargs)


def _collected_by(client: Any) -> list[int]:
    """Return the sizes of the collections in which it could gather work."""
    values = [client, *getattr(client, "__dict__", {}).values()]
    return [len(each) for each in values if isinstance(each, list | dict | set | deque | bytearray) and each]


def _parts(value: Any) -> list[Any]:
    """A resource may yield a few things together, or a cursor."""
    members = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    if isinstance(value, SimpleNamespace):
        members = vars(value).values()
    elif dataclasses.is_dataclass(value):
        members = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    parts = [value, *(members if len(members) < 100 else ())]
    return [
        part.connection if hasattr(type(part), "fetchall") and hasattr(part, "connection") else part for part in parts
    ]


def _may_buffer(part: Any) -> bool:
    with suppress(Exception):
        if is_a(part, "_csv.writer", "csv.DictWriter"):  # It hides its file.
            return True
        return any(inspect.isroutine(getattr(part, name, None)) for name in ("commit", "flush", "is_in_transaction"))
    return False
