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

from taskiter_runner.items.hooks.keys import Key
from taskiter_runner.items.hooks.cache import Shelf, shelf_of_step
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


class Lender:
    """The connections that are out during one step."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._out: dict[Loan, tuple[Key, Session]] = {}
        shelf.at_end_of_step(self._end)

    @staticmethod
    def of(shelf: Shelf) -> Lender:
        lender: Lender = shelf.notes.get(Lender) or shelf.notes.setdefault(Lender, Lender(shelf))
        return lender

    def take(self, key: Key) -> Any:
        """Return a session that works, if the thread has one."""
        self._take_back_dropped()
        while (session := self._shelf.take(key)) is not None and not session.is_alive():
            session.close()
        return session

    def lend(self, key: Key, session: Session, hook: Any, terms: type[Loan]) -> Any:
        self._out[loan := terms(session.connection, self._take_back)] = key, session
        stand_in = loan.stand_in()
        vars(hook).update(dict.fromkeys(session.attributes, stand_in))
        return stand_in

    def _take_back_dropped(self) -> None:
        for loan in [loan for loan in self._out if not loan.is_in_use]:
            self._out.pop(loan) if loan.is_altered else self._keep(loan)

    def _take_back(self, loan: Loan) -> None:
        if loan in self._out and not loan.is_altered and shelf_of_step() is self._shelf:
            self._keep(loan)
        else:
            self._out.pop(loan, None)
            loan.connection.close()

    def _keep(self, loan: Loan) -> None:
        key, session = self._out.pop(loan)
        try:
            session.reset()
        except Exception:
            session.close()
        else:
            self._shelf.put(key, session)

    def _end(self, has_failed: bool) -> None:
        self._take_back_dropped()
        self._out.clear()


class Loan:
    """The terms on which one ``get_conn()`` has a connection."""

    def __init__(self, connection: Any, hand_back: Callable[[Loan], None]) -> None:
        self.connection = connection
        self.is_closed = self.is_altered = False
        self._hand_back = hand_back
        self._users: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stand_in: Callable[[], object] = lambda: None

    @property
    def is_in_use(self) -> bool:
        return self._stand_in() is not None or bool(self._users)

    def stand_in(self) -> Any:
        self._stand_in = weakref.ref(made := LentConnection(self))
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


class WatchedLoan(Loan):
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
    def __init__(self, cursor: Any, loan: WatchedLoan) -> None:
        super().__init__(cursor)
        self._self_loan = loan

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__wrapped__, name)
        if name in _EXECUTING:
            return partial(self._self_execute, value)
        is_way_to_session = callable(value) or hasattr(value, "cursor")
        self._self_loan.is_altered |= is_way_to_session and name not in _HARMLESS_OF_CURSORS
        return value

    def __iter__(self) -> Any:
        return iter(self.__wrapped__)

    def __next__(self) -> Any:
        return next(self.__wrapped__)

    def __enter__(self) -> Any:
        return self._self_or(self.__wrapped__.__enter__())

    def _self_execute(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._self_loan.note_statement(args)
        return self._self_or(method(*args, **kwargs))

    def _self_or(self, result: Any) -> Any:
        return self if result is self.__wrapped__ else result


class LentConnection:
    """Passes for the driver's connection, also in ``isinstance``."""

    __slots__ = ("__loan", "__weakref__")
    __loan: Loan

    def __init__(self, loan: Loan) -> None:
        object.__setattr__(self, "_LentConnection__loan", loan)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__loan.connection)

    def __repr__(self) -> str:
        return repr(self.__loan.connection)

    def __getattr__(self, name: str) -> Any:
        loan = self.__loan
        if loan.is_closed and name == "closed":
            return True
        value = getattr(loan.connection, name)
        if loan.is_closed and (callable(value) or name not in _HARMLESS):
            raise self.__closed_error()
        if name in _EXECUTING:
            return partial(loan.execute, value)
        if name == "cursor":
            return lambda *args, **kwargs: loan.note_cursor(value(*args, **kwargs))
        loan.is_altered |= name not in _HARMLESS
        return value

    def __setattr__(self, name: str, value: object) -> None:
        if (loan := self.__loan).is_closed:
            raise self.__closed_error()
        loan.is_altered |= name != "autocommit"
        setattr(loan.connection, name, value)

    def close(self) -> None:
        self.__loan.close()

    def __enter__(self) -> Any:
        if (loan := self.__loan).is_closed:
            raise self.__closed_error()
        entered = loan.connection.__enter__()
        return self if entered is loan.connection else loan.note_cursor(entered)

    def __exit__(self, kind: type[BaseException] | None, *more: Any) -> Any:
        if (loan := self.__loan).is_closed:
            return None
        if type(loan.connection).__module__.partition(".")[0] != "psycopg":
            return loan.connection.__exit__(kind, *more)
        if kind is None and not loan.connection.closed:  # Its own would close the connection, too.
            loan.connection.commit()
        return loan.close()

    def __closed_error(self) -> Exception:
        kind: type[Exception] = getattr(self.__loan.connection, "InterfaceError", RuntimeError)
        return kind("the connection is closed; call get_conn() for another")
