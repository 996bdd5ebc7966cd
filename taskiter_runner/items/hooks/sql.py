"""
SQL hooks: ``get_conn()`` gives a connection that an earlier call has finished with.

A connection is finished with when it is closed, or when nothing refers to it any more: just when it would have ended.
One that is still held as the step ends stays with its holder for good.
"""

from __future__ import annotations

import copy
import re
from contextlib import closing, suppress
from functools import cache, cached_property
from time import monotonic
from typing import Any

from taskiter_runner.items.hooks.keys import Key, SetUp, TooDeep, state_of
from taskiter_runner.items.hooks.loans import LentConnection, Loan
from taskiter_runner.items.hooks.shelf import Shelf, shelf_of_step
from taskiter_runner.sdk import hooks

BASE = "airflow.providers.common.sql.hooks.sql.DbApiHook"

IDLE_SECONDS = 1
"""A connection that has been idle for longer is tried first, as the server may have ended it."""

_LASTING = re.compile(
    r"""(?:^|;|\*/|--[^\n]*\n)\s*
    (?:set|use|pragma|attach|lock|declare|prepare|alter\s+session|create\s+(?:\w+\s+){0,3}(?:temp|temporary|volatile))\b
    |\b(?:into|table)\s+\#|\bget_lock\b|:=""",
    re.IGNORECASE | re.VERBOSE,
)
"""Statements whose effect outlasts their transaction."""


def treatment_of(name: str, member: object) -> Any:
    return {"get_conn": connection, "run": run}.get(name)


class Session:
    """
    An open connection.

    :param steward: A copy of the hook that opened it, which knows how to talk to this driver.
    """

    def __init__(self, connection: Any, steward: Any, attributes: list[str]) -> None:
        self.connection = connection
        self.attributes = attributes
        """Where the hook keeps it."""
        self._steward = steward
        self._autocommit = steward.get_autocommit(connection)
        self._idle_since = monotonic()

    def is_alive(self) -> bool:
        if monotonic() - self._idle_since > IDLE_SECONDS:
            try:
                self._execute(hooks.test_statement(self._steward))
                self.connection.rollback()
            except Exception:
                return False
        return True

    def reset(self) -> None:
        """Raises if the connection is broken."""
        connection = self.connection
        connection.rollback()
        if _can_discard(self._steward):
            connection.autocommit = True
            self._execute("DISCARD ALL")
            hooks.forget_prepared_statements(connection)
            getattr(connection, "notices", []).clear()
        if self._steward.get_autocommit(connection) != self._autocommit:
            self._steward.set_autocommit(connection, self._autocommit)
        self._idle_since = monotonic()

    def close(self) -> None:
        with suppress(Exception):
            self.connection.close()

    def _execute(self, statement: str) -> None:
        with closing(self.connection.cursor()) as cursor:
            cursor.execute(statement)
            if cursor.description:
                cursor.fetchall()


class Lender:
    """The connections that are out during one step."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._out: dict[Loan, tuple[Key, Session]] = {}
        shelf.at_end_of_step(self._end)

    def lend(self, key: Key, session: Session, hook: Any) -> LentConnection:
        self._out[loan := Loan(session.connection, self._take_back)] = key, session
        stand_in = loan.stand_in()
        vars(hook).update(dict.fromkeys(session.attributes, stand_in))
        return stand_in

    def take_back_dropped(self) -> None:
        for loan in [loan for loan in self._out if not loan.is_in_use and not loan.is_altered]:
            self._keep(loan)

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
        self.take_back_dropped()
        self._out.clear()


def connection(shelf: Shelf, set_up: SetUp) -> Any:
    hook = set_up.hook
    lender: Lender = shelf.notes.get(Lender) or shelf.notes.setdefault(Lender, Lender(shelf))
    lender.take_back_dropped()
    held = [name for name, value in vars(hook).items() if type(value) is LentConnection]
    if any(not _is_closed(vars(hook)[name]) for name in held):  # Whether it wants that one again is the hook's to say.
        return shelf.build(set_up)
    vars(hook).update(dict.fromkeys(held))
    with suppress(Exception):  # If it needs one and there is none, its own code says so.
        hook.connection  # noqa: B018  It looks the connection up, which thereby becomes part of the state.
    try:
        key = set_up.key(state_of(hook, without=_derived(hook.__class__)))
    except TooDeep:
        return shelf.build(set_up)
    while (session := shelf.take(key)) is not None and not session.is_alive():
        session.close()
    if session is None:
        steward, made = copy.copy(hook), shelf.build(set_up)
        if not all(hasattr(made, name) for name in ("cursor", "rollback", "close")):
            return made
        session = Session(made, steward, [name for name, value in vars(hook).items() if value is made])
    return lender.lend(key, session, hook)


def run(shelf: Shelf, set_up: SetUp) -> Any:
    """Statements that would leave a trace on the session get a connection of their own."""
    sql = set_up.args[0] if set_up.args else set_up.kwargs.get("sql")
    statements = sql if isinstance(sql, list | tuple) else [sql]
    if _can_discard(set_up.hook) or all(isinstance(each, str) and not _LASTING.search(each) for each in statements):
        return set_up.run()
    return shelf.build(set_up)


def _can_discard(hook: Any) -> bool:
    return getattr(hook, "conn_type", None) == "postgres"


def _is_closed(stand_in: LentConnection) -> bool:
    return bool(getattr(stand_in, "closed", False))


@cache
def _derived(hook_class: type) -> set[str]:
    """Return the attributes that a hook works out from the rest of its state, or fills with a query's results."""
    members = (each for base in hook_class.__mro__ for each in vars(base).items())
    return {"descriptions", *(name for name, member in members if isinstance(member, cached_property))}
