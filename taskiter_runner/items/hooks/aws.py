"""
The Amazon provider's hooks, whose boto3 clients are reused without being asked for.

A client holds nothing of the requests that it has made, refreshes its own credentials and reopens its connections. So
it is as good as new if all that it was made from is the same, and no item has altered it.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from airflow.sdk.configuration import conf

from taskiter_runner.items.hooks.keys import Key, Same, SetUp, TooDeep, state_of
from taskiter_runner.items.hooks.shelf import Shelf
from taskiter_runner.sdk import hooks

BASE = "airflow.providers.amazon.aws.hooks.base_aws.AwsGenericHook"

_PROVIDER = "airflow.providers.amazon."
_DERIVED = ("conn", "resource", "_client", "_transfer_config", "account_id", "waiter_path")
"""What a hook works out from the rest of its state."""
_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_REGISTERING = ("register", "register_first", "register_last", "unregister")


def is_stock(hook_class: type) -> bool:
    """Another's hook or session factory may go by something that we can't see, such as the item's context."""
    return hook_class.__module__.startswith(_PROVIDER) and not conf.get("aws", "session_factory", fallback=None)


def treatment_of(name: str, member: object) -> Any:
    if name in ("conn", "resource") and not isinstance(member, property):
        return client
    return None


class Client:
    """A client or a resource, and whether an item has altered it."""

    def __init__(self, made: Any) -> None:
        self.made = made
        self._client = getattr(made.meta, "client", made)
        self._attributes = self._current_attributes()
        self._has_handlers = False
        events = self._client.meta.events
        for name in _REGISTERING:
            setattr(events, name, self._noting(getattr(events, name)))

    @property
    def is_as_new(self) -> bool:
        return not self._has_handlers and self._current_attributes() == self._attributes

    def close(self) -> None:
        """Nothing: a response's body may still be being read, and the garbage collector closes the rest."""

    def _current_attributes(self) -> list[tuple[str, Same]]:
        parts = (self.made, self._client, self._client.meta.config)
        return [(name, Same(value)) for part in parts for name, value in vars(part).items() if name[0] != "_"]

    def _noting(self, register: Callable[..., Any]) -> Callable[..., Any]:
        def noted(event_name: str, handler: Any = None, *args: Any, **kwargs: Any) -> Any:
            # Each upload and download registers the same few, which act only on its own requests.
            self._has_handlers |= not getattr(handler, "__module__", "").startswith("s3transfer.")
            return register(event_name, handler, *args, **kwargs)

        return noted


def client(shelf: Shelf, set_up: SetUp) -> Any:
    hook = set_up.hook
    hook.conn_config  # noqa: B018  It looks the connection up, which thereby becomes part of the state.
    try:
        key = set_up.key(state_of(hook, without=_DERIVED)), _surroundings()
    except TooDeep:
        return shelf.build(set_up)
    if (kept := shelf.take(key)) is None:
        made = _build(shelf, set_up)
        if not type(made).__module__.startswith(("botocore.", "boto3.")):
            return made
        kept = Client(made)
    shelf.at_end_of_step(lambda has_failed: shelf.put(key, kept) if kept.is_as_new else None)
    return kept.made


def _build(shelf: Shelf, set_up: SetUp) -> Any:
    hook, get_session = set_up.hook, set_up.hook.get_session

    def with_shared_models(*args: Any, **kwargs: Any) -> Any:
        hooks.share_service_models(session := get_session(*args, **kwargs))
        return session

    if vars(hook).setdefault("get_session", with_shared_models) is not with_shared_models:
        return shelf.build(set_up)
    try:
        return shelf.build(set_up)
    finally:
        del vars(hook)["get_session"]


def _surroundings() -> Key:
    """Return what boto3 reads when the connection leaves something open."""
    variables = {name: os.environ[name] for name in os.environ if name.startswith("AWS_")}
    return frozenset(variables.items()), *(_version(variables.get(*each)) for each in _FILES.items())


def _version(file: str) -> Key:
    try:
        status = os.stat(os.path.expanduser(file))
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
