"""
``SSHHook`` and ``SFTPHook``: only the login is reused.

Each ``get_conn()`` has a client of its own on it. A command or an SFTP session is a new channel, for which the server
starts a new process, so it has no working directory or variable of an earlier one.
"""

from __future__ import annotations

import copy
import weakref
from contextlib import suppress
from typing import Any

from taskiter_runner.items.hooks.cache import ThreadCache
from taskiter_runner.items.hooks.checkouts import Checkout, Checkouts
from taskiter_runner.items.hooks.keys import SetUp, TooDeep, state_of, version_of
from taskiter_runner.sdk import hooks

BASE = "airflow.providers.ssh.hooks.ssh.SSHHook"

_KEYS = ("pkey", "host_key")
"""Each hook parses its own."""
_SECONDS_TO_ANSWER = 10


def treatment_of(name: str, member: object) -> Any:
    return client if getattr(member, "__qualname__", None) == "SSHHook.get_conn" else None


class Login:
    """:param connection: The client that has logged in, which no item gets."""

    attributes = ("client",)

    def __init__(self, connection: Any, proxy: object) -> None:
        self.connection, self.proxy = connection, proxy
        self._transport = connection.get_transport()
        self._settings = hooks.ssh_settings(self._transport)

    def is_alive(self) -> bool:
        """The server may have ended it, and some allow only one channel for each login."""
        try:
            self._transport.open_session(timeout=_SECONDS_TO_ANSWER).close()
        except Exception:
            return False
        return True

    def reset(self) -> None:
        if hooks.ssh_settings(self._transport) != self._settings:
            raise ValueError("an item has altered the transport")
        for channel in hooks.open_ssh_channels(self._transport):
            channel.close()

    def close(self) -> None:
        with suppress(Exception):
            self.connection.close()


class ClientLoan(Checkout):
    _of_sftp: frozenset[int] = frozenset()
    """The channels of its SFTP clients. Those say whether they are in use, as paramiko may hold on to a channel."""

    @property
    def is_in_use(self) -> bool:
        channels = hooks.open_ssh_channels(transport) if (transport := self.connection.get_transport()) else ()
        return super().is_in_use or any(each.get_id() not in self._of_sftp for each in channels)

    def stand_in(self) -> Any:
        self._stand_in = weakref.ref(made := copy.copy(self.connection))
        made.close, made.open_sftp = self.close, self._open_sftp
        return made

    def _open_sftp(self) -> Any:
        if self.is_closed:
            raise ConnectionError("the SSH client is closed; call get_conn() for another")
        sftp = self.note_cursor(self.connection.open_sftp())
        self._of_sftp |= {sftp.get_channel().get_id()}
        return sftp

    def close(self) -> None:
        if (made := self._stand_in()) is not None and not self.is_closed:
            hooks.detach_ssh_client(made)
            self._stand_in = lambda: None
        super().close()


def client(cache: ThreadCache, set_up: SetUp) -> Any:
    hook, checkouts = set_up.hook, Checkouts.of(cache)
    if hook.client is not None and hook.client.get_transport() is not None:  # The hook's own code sees to that one.
        return cache.build(set_up)
    if vars(hook).get("host_proxy") is not None and not getattr(hook, "host_proxy_cmd", None):  # The item's own.
        return cache.build(set_up)
    try:
        state = state_of(hook, without=(*_KEYS, *hooks.NOT_OF_SSH_LOGIN))
    except TooDeep:
        return cache.build(set_up)
    keys = [key and key.asbytes() for key in (getattr(hook, name) for name in _KEYS)]
    key = set_up.key(state, keys, hook.key_file and version_of(hook.key_file))
    if (login := checkouts.take(key)) is None:
        # Logging in leaves the hook in a cycle, through which it would seem to hold its client beyond the item.
        made = cache.build(set_up._replace(hook=(twin := copy.copy(hook))))
        try:
            login = Login(made, vars(twin).get("host_proxy"))
        except AttributeError:  # A release of paramiko that we can't look into.
            vars(hook).update(vars(twin))
            return made
    vars(hook)["host_proxy"] = login.proxy  # Or asking for it would start another.
    return checkouts.check_out(key, login, hook, ClientLoan)
