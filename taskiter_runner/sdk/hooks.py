"""The private side of hooks, and of the libraries that their clients come from."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import ModuleType
from typing import Any

import wrapt

from taskiter_runner.core.current import CURRENT

NOT_STATE = frozenset({"_log"})
"""What a hook sets on itself without that having any bearing on its client."""

Treatments = dict[Any, Callable[..., Any]]
Adapt = Callable[[type, bool | None], Treatments]
Wish = Callable[[Any], bool | None]
"""Gives the ``reuse_hooks`` of an indexed task."""


class HookClasses:
    """The classes of the hooks that the items of one try have made, each with what `adapt` has said of it."""

    current: HookClasses | None = None

    def __init__(self, adapt: Adapt, wish_of: Wish) -> None:
        self._adapt = adapt
        self._wish_of = wish_of
        self._treatments: dict[tuple[type, bool | None], Treatments] = {}

    def treatments_of(self, hook_class: type, *, is_made: bool = False) -> Treatments:
        """Return those for the calling item. The steps of a group may differ in what they wish."""
        if (task := CURRENT.get()) is None:
            return {}
        if (key := (hook_class, self._wish_of(task))) not in self._treatments and is_made:
            self._treatments[key] = self._adapt(*key)
        return self._treatments.get(key, {})


@contextmanager
def adapted(adapt: Adapt, wish_of: Wish) -> Iterator[None]:
    """Meanwhile, call ``adapt`` with the class of a hook before an item makes the first of them."""
    _await_base_class()
    HookClasses.current = HookClasses(adapt, wish_of)
    try:
        yield
    finally:
        HookClasses.current = None


@cache
def _await_base_class() -> None:
    wrapt.register_post_import_hook(_intercept_making, "airflow.sdk.bases.hook")


def _intercept_making(module: ModuleType) -> None:
    """A subclass's ``__init__`` begins before the base class's, and need not call that at all."""
    base: Any = module.BaseHook

    def new(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        if classes := HookClasses.current:
            classes.treatments_of(cls, is_made=True)
        make = super(base, cls).__new__
        return make(cls) if make is object.__new__ else make(cls, *args, **kwargs)

    base.__new__ = staticmethod(new)


def test_statement(sql_hook: Any) -> str:
    return str(sql_hook._test_connection_sql)


def forget_prepared_statements(connection: Any) -> None:
    """Not every release of psycopg 3 notices that ``DISCARD ALL`` has removed them."""
    with suppress(AttributeError):
        connection._prepared.clear()


_loaders: dict[tuple[str, ...], Any] = {}


def share_service_models(session: Any) -> None:
    """Have a boto3 session read its services' descriptions from one cache. They are nine tenths of a client's cost."""
    with suppress(AttributeError):  # An aiobotocore session, which Airflow gives such a cache itself.
        own = session._session.get_component("data_loader")
        session._session.register_component("data_loader", _loaders.setdefault(tuple(own.search_paths), own))


def aws_credentials(client: Any) -> Any:
    return client._request_signer._credentials


def set_aws_credentials(client: Any, credentials: Any) -> None:
    client._request_signer._credentials = credentials


NOT_OF_SSH_LOGIN = ("client", "conn", "host_proxy", "cmd_timeout", "_ssh_conn", "_sftp_conn", "_conn_count")
"""The attributes of an SSH or SFTP hook that have no bearing on how it logs in."""


def ssh_settings(transport: Any) -> tuple[object, ...]:
    """Return all that an item could do to a paramiko transport, and the next would notice."""
    forwarding = transport._tcp_handler, transport._x11_handler, transport._forward_agent_handler
    sizes = transport.default_window_size, transport.default_max_packet_size
    return transport.is_active(), transport.channel_timeout, transport._channels, *forwarding, *sizes


def open_ssh_channels(transport: Any) -> list[Any]:
    return [channel for channel in transport._channels.values() if not channel.closed]


def detach_ssh_client(client: Any) -> None:
    """Leave it as closing would, and its transport open."""
    client._transport = None
