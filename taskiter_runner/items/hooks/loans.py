"""A database connection as an item sees it: closing it hands it back."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_HARMLESS = frozenset(
    {"autocommit", "get_autocommit", "commit", "rollback", "transaction", "closed", "in_transaction", "info", "status"}
    | {"broken", "encoding", "get_backend_pid", "server_version"}
)
"""Using any other attribute may alter the connection in a way that we can't undo."""
_MAKING_CURSORS = ("cursor", "execute", "executemany")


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

    def stand_in(self) -> LentConnection:
        self._stand_in = weakref.ref(made := LentConnection(self))
        return made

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
        if name in _MAKING_CURSORS:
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
