"""Making a database session as it was when it was opened, for the drivers that can."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from taskiter_runner.sdk import hooks

_MYSQL = "airflow.providers.mysql.hooks.mysql"
_FORGETTING_LAST_ID = {
    "mysql": ["DO LAST_INSERT_ID(0)"],
    "sqlite": ["SAVEPOINT s", "CREATE TEMP TABLE s (x)", "INSERT INTO s (rowid) VALUES (0)", "ROLLBACK"],
}
"""By type of connection."""


def can_reset(hook: Any) -> bool:
    """MySQL resets a session by logging in again, which a token that expires is no good for."""
    kind = getattr(hook, "conn_type", None)
    return kind == "postgres" or (type(hook).__module__ == _MYSQL and not hook.connection.extra_dejson.get("iam"))


def reset_for(hook: Any, connection: Any) -> Callable[[], None]:
    """
    For a new connection: return what resets it once its transaction has ended. That may change ``autocommit``.

    Unless the hook `can_reset`, it only removes what a harmless statement leaves behind.
    """
    if not can_reset(hook):
        return partial(execute, connection, *_FORGETTING_LAST_ID.get(getattr(hook, "conn_type", ""), ()))
    if hook.conn_type == "postgres":
        return partial(_discard_all, connection)
    to = hook.connection
    login = to.login, to.password or "", hook.schema or to.schema or ""
    if hasattr(connection, "cmd_change_user"):  # MySQL's own connector, which sets the session up again itself.
        return partial(connection.cmd_change_user, *login, connection.charset_id)
    return partial(_change_user, connection, login, connection.character_set_name(), hook.init_command)


def execute(connection: Any, *statements: str) -> None:
    for statement in statements:
        with closing(connection.cursor()) as cursor:
            cursor.execute(statement)
            if cursor.description:
                cursor.fetchall()


def _discard_all(connection: Any) -> None:
    connection.autocommit = True
    execute(connection, "DISCARD ALL")
    hooks.forget_prepared_statements(connection)
    getattr(connection, "notices", []).clear()


def _change_user(connection: Any, login: tuple[str, str, str], charset: str, init_command: str | None) -> None:
    """For mysqlclient, in the order in which it sets up a new one."""
    connection.change_user(*login)
    execute(connection, *filter(None, [init_command]))
    connection.set_character_set(charset)
