"""Telling from an error that a connection may be of no more use. No client library is imported for it."""

from __future__ import annotations

import errno
import re
from contextlib import suppress

from taskiter_runner.core.errors import message_of, with_causes

_CLASSES = re.compile(
    r"Connect(ion|or)?(Error|Exception|Closed|Lost|Reset|Refused|Failure|Timeout|DoesNotExist|WrongState)|Disconnect"
    r"|(Interface|Network|Transport|Protocol|ChunkedEncoding|ServiceRequest|ServiceResponse|SSL|ReadTimeout)Error"
    r"|IncompleteRead|ImproperConnectionState|SSHException|ChannelClosed|^(EOF|Timeout)Error$"
)
"""In the name of its class, or of a base. A reply that has timed out may yet come, as the answer to the next call."""
_ERRNOS = (errno.ENOTCONN, errno.ENOTSOCK, errno.EBADF, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN)
_SQLSTATES = ("08", "57P", "25P03", "25P04")
"""The standard's class for connections, and PostgreSQL's reasons for ending one."""
_OF_MYSQL = (1053, 1927, 2002, 2003, 2006, 2013, 2055, 4031)
_TEXT = re.compile(
    r"(connection|socket|session) (is |was |has been |already )?(closed|lost|reset)|closed (the connection|database)"
    r"|not connected",
    re.IGNORECASE,
)


def is_connection_error(error: BaseException) -> bool:
    for each in with_causes(error):
        with suppress(Exception):  # It only looks like one of the errors that we know.
            if _is_one(each):
                return True
    return False


def sqlstate_of(error: BaseException) -> str:
    found = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    return found if isinstance(found, str) else ""


def _is_one(error: BaseException) -> bool:
    names, package = [kind.__name__ for kind in type(error).__mro__], type(error).__module__.lower()
    if any(map(_CLASSES.search, names)) or (isinstance(error, OSError) and error.errno in _ERRNOS):
        return True
    if package.startswith(("mysql", "pymysql")):
        return error.args[0] in _OF_MYSQL or sqlstate_of(error).startswith(_SQLSTATES)
    if state := sqlstate_of(error):
        return state.startswith(_SQLSTATES)
    # DB-API's class for a disconnect. SQLite uses it for much else, and SQLAlchemy has the driver's as its cause.
    is_operational = "OperationalError" in names and not package.startswith(("sqlite", "sqlalchemy"))
    return is_operational or bool(_TEXT.search(message_of(error)[:1000]))
