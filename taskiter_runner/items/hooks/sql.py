"""
SQL hooks: ``get_conn()`` gives a connection that an earlier call has finished with.

Its session is reset if the driver can do that. Any other is passed on only after statements known to be harmless.
"""

from __future__ import annotations

import copy
from contextlib import suppress
from functools import cache, cached_property
from time import monotonic
from typing import Any

from taskiter_runner.items.hooks.cache import ThreadCache
from taskiter_runner.items.hooks.checkouts import CheckedOutConnection, Checkout, Checkouts, WatchedCheckout
from taskiter_runner.items.hooks.keys import SetUp, TooDeep, state_of
from taskiter_runner.items.hooks.resets import can_reset, execute, reset_for
from taskiter_runner.items.hooks.statements import is_harmless
from taskiter_runner.sdk import hooks

BASE = "airflow.providers.common.sql.hooks.sql.DbApiHook"

IDLE_SECONDS = 1
"""A connection that has been idle for longer is tried first, as the server may have ended it."""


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
        self._reset = reset_for(steward, connection)
        self._autocommit = steward.get_autocommit(connection)
        self._idle_since = monotonic()

    def is_alive(self) -> bool:
        if monotonic() - self._idle_since > IDLE_SECONDS:
            try:
                execute(self.connection, hooks.test_statement(self._steward))
                self.connection.rollback()
            except Exception:
                return False
        return True

    def reset(self) -> None:
        """Raises if the connection is broken."""
        connection = self.connection
        connection.rollback()
        self._reset()
        if self._steward.get_autocommit(connection) != self._autocommit:
            self._steward.set_autocommit(connection, self._autocommit)
        self._idle_since = monotonic()

    def close(self) -> None:
        with suppress(Exception):
            self.connection.close()


def connection(cache: ThreadCache, set_up: SetUp) -> Any:
    hook, checkouts = set_up.hook, Checkouts.of(cache)
    held = [name for name, value in vars(hook).items() if type(value) is CheckedOutConnection]
    if any(not _is_closed(vars(hook)[name]) for name in held):  # Whether it wants that one again is the hook's to say.
        return cache.build(set_up)
    vars(hook).update(dict.fromkeys(held))
    with suppress(Exception):  # If it needs one and there is none, its own code says so.
        hook.connection  # noqa: B018  It looks the connection up, which thereby becomes part of the state.
    try:
        key = set_up.key(state_of(hook, without=_derived(hook.__class__)))
    except TooDeep:
        return cache.build(set_up)
    if (session := checkouts.take(key)) is None:
        steward, made = copy.copy(hook), cache.build(set_up)
        if not all(hasattr(made, name) for name in ("cursor", "rollback", "close")):
            return made
        session = Session(made, steward, [name for name, value in vars(hook).items() if value is made])
    return checkouts.check_out(key, session, hook, Checkout if can_reset(hook) else WatchedCheckout)


def run(cache: ThreadCache, set_up: SetUp) -> Any:
    """Statements that may leave a trace on the session, or read one, get a connection of their own."""
    sql = set_up.args[0] if set_up.args else set_up.kwargs.get("sql")
    statements = sql if isinstance(sql, list | tuple) else [sql]
    if can_reset(set_up.hook) or all(map(is_harmless, statements)):
        return set_up.run()
    return cache.build(set_up)


def _is_closed(stand_in: CheckedOutConnection) -> bool:
    return bool(getattr(stand_in, "closed", False))


@cache
def _derived(hook_class: type) -> set[str]:
    """Return the attributes that a hook works out from the rest of its state, or fills with a query's results."""
    members = (each for base in hook_class.__mro__ for each in vars(base).items())
    return {"descriptions", *(name for name, member in members if isinstance(member, cached_property))}
