"""
A connection as an item sees it: closing it hands it back.

It is finished with when it is closed, or when nothing refers to it any more: just when it would have ended. One that
is still held as the step ends stays with its holder for good.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import wrapt

from taskiter_runner.items.hooks.cache import ThreadCache, cache_of_step
from taskiter_runner.items.hooks.keys import Key
from taskiter_runner.items.hooks.statements import is_harmless

_HARMLESS = frozenset(
    {"autocommit", "get_autocommit", "commit", "rollback", "transaction", "closed", "in_transaction", "info", "status"}
    | {"broken", "encoding", "get_backend_pid", "server_version"}
)
"""Using any other attribute may alter the connection in a way that we can't undo."""
_EXECUTING = ("execute", "executemany")
_HARMLESS_OF_CURSORS = ("close", "fetchone", "fetchmany", "fetchall", "nextset", "scroll", "setinputsizes", "mogrify")


class Session(Protocol):
    connection: Any

    @property
    def attributes(self) -> Iterable[str]:
        """Where the hook keeps it."""

    def is_alive(self) -> bool: ...

    def reset(self) -> None:
        """Raises if it is not to be passed on."""

    def close(self) -> None: ...


class Checkouts:
    """The connections that are out during one step."""

    def __init__(self, cache: ThreadCache) -> None:
        self._cache = cache
        self._out: dict[Checkout, tuple[Key, Session]] = {}
        cache.at_end_of_step(self._end)

    @staticmethod
    def of(cache: ThreadCache) -> Checkouts:
        checkouts: Checkouts = cache.step_state.get(Checkouts) or cache.step_state.setdefault(
            Checkouts, Checkouts(cache)
        )
        return checkouts

    def take(self, key: Key) -> Any:
        """Return a session that works, if the thread has one."""
        self._take_back_dropped()
        while (session := self._cache.take(key)) is not None and not session.is_alive():
            session.close()
        return session

    def check_out(self, key: Key, session: Session, hook: Any, terms: type[Checkout]) -> Any:
        self._out[checkout := terms(session.connection, self._take_back)] = key, session
        stand_in = checkout.stand_in()
        vars(hook).update(dict.fromkeys(session.attributes, stand_in))
        return stand_in

    def _take_back_dropped(self) -> None:
        for checkout in [checkout for checkout in self._out if not checkout.is_in_use]:
            self._out.pop(checkout) if checkout.is_altered else self._keep(checkout)

    def _take_back(self, checkout: Checkout) -> None:
        if checkout in self._out and not checkout.is_altered and cache_of_step() is self._cache:
            self._keep(checkout)
        else:
            self._out.pop(checkout, None)
            checkout.connection.close()

    def _keep(self, checkout: Checkout) -> None:
        key, session = self._out.pop(checkout)
        try:
            session.reset()
        except Exception:
            session.close()
        else:
            self._cache.put(key, session)

    def _end(self, has_failed: bool) -> None:
        self._take_back_dropped()
        self._out.clear()


class Checkout:
    """The terms on which one ``get_conn()`` has a connection."""

    def __init__(self, connection: Any, hand_back: Callable[[Checkout], None]) -> None:
        self.connection = connection
        self.is_closed = self.is_altered = False
        self._hand_back = hand_back
        self._users: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stand_in: Callable[[], object] = lambda: None

    @property
    def is_in_use(self) -> bool:
        return self._stand_in() is not None or bool(self._users)

    def stand_in(self) -> Any:
        self._stand_in = weakref.ref(made := CheckedOutConnection(self))
        return made

    def execute(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For a connection's shortcut, which makes a cursor."""
        return self.note_cursor(method(*args, **kwargs))

    def note_cursor(self, cursor: Any) -> Any:
        try:
            self._users.add(cursor)
        except TypeError:
            self.is_altered = True
        return cursor

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            for cursor in list(self._users):
                with suppress(Exception):
                    cursor.close()
            self._hand_back(self)


class WatchedCheckout(Checkout):
    """For a session that can't be reset. It counts as altered by whatever is not known to be harmless."""

    def execute(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.note_statement(args)
        return super().execute(method, *args, **kwargs)

    def note_statement(self, arguments: tuple[Any, ...]) -> None:
        self.is_altered = self.is_altered or not (arguments and is_harmless(arguments[0]))

    def note_cursor(self, cursor: Any) -> Any:
        super().note_cursor(cursor)
        return cursor if self.is_altered else WatchedCursor(cursor, self)


class WatchedCursor(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, cursor: Any, checkout: WatchedCheckout) -> None:
        super().__init__(cursor)
        self._self_checkout = checkout

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__wrapped__, name)
        if name in _EXECUTING:
            return partial(self._self_execute, value)
        is_way_to_session = callable(value) or hasattr(value, "cursor")
        self._self_checkout.is_altered |= is_way_to_session and name not in _HARMLESS_OF_CURSORS
        return value

    def __iter__(self) -> Any:
        return iter(self.__wrapped__)

    def __next__(self) -> Any:
        return next(self.__wrapped__)

    def __enter__(self) -> Any:
        return self._self_or(self.__wrapped__.__enter__())

    def _self_execute(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._self_checkout.note_statement(args)
        return self._self_or(method(*args, **kwargs))

    def _self_or(self, result: Any) -> Any:
        return self if result is self.__wrapped__ else result


class CheckedOutConnection:
    """Passes for the driver's connection, also in ``isinstance``."""

    __slots__ = ("__checkout", "__weakref__")
    __checkout: Checkout

    def __init__(self, checkout: Checkout) -> None:
        object.__setattr__(self, "_CheckedOutConnection__checkout", checkout)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__checkout.connection)

    def __repr__(self) -> str:
        return repr(self.__checkout.connection)

    def __getattr__(self, name: str) -> Any:
        checkout = self.__checkout
        if checkout.is_closed and name == "closed":
            return True
        value = getattr(checkout.connection, name)
        if checkout.is_closed and (callable(value) or name not in _HARMLESS):
            raise self.__closed_error()
        if name in _EXECUTING:
            return partial(checkout.execute, value)
        if name == "cursor":
            return lambda *args, **kwargs: checkout.note_cursor(value(*args, **kwargs))
        checkout.is_altered |= name not in _HARMLESS
        return value

    def __setattr__(self, name: str, value: object) -> None:
        if (checkout := self.__checkout).is_closed:
            raise self.__closed_error()
        checkout.is_altered |= name != "autocommit"
        setattr(checkout.connection, name, value)

    def close(self) -> None:
        self.__checkout.close()

    def __enter__(self) -> Any:
        if (checkout := self.__checkout).is_closed:
            raise self.__closed_error()
        entered = checkout.connection.__enter__()
        return self if entered is checkout.connection else checkout.note_cursor(entered)

    def __exit__(self, kind: type[BaseException] | None, *more: Any) -> Any:
        if (checkout := self.__checkout).is_closed:
            return None
        if type(checkout.connection).__module__.partition(".")[0] != "psycopg":
            return checkout.connection.__exit__(kind, *more)
        if kind is None and not checkout.connection.closed:  # Its own would close the connection, too.
            checkout.connection.commit()
        return checkout.close()

    def __closed_error(self) -> Exception:
        kind: type[Exception] = getattr(self.__checkout.connection, "InterfaceError", RuntimeError)
        return kind("the connection is closed; call get_conn() for another")
