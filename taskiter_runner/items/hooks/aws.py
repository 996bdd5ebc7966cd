"""
The Amazon provider's hooks, whose boto3 clients are reused without being asked for.

A client reopens its own connections, so it is as good as new if all that it was made from is the same, no item has
altered it, and it has learnt nothing from its requests. It learns:

- from a request that it sends again: that uses up its retry quota, or tells it a bucket's region;
- from every request, if it limits its own rate, as in the retry mode ``adaptive``;
- from an S3 Express bucket, whose session it keeps.

Its temporary credentials age, too. It refreshes them in time for a request, but a presigned URL ends when they do. So
an item that presigns gets new ones.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from airflow.sdk.configuration import conf

from taskiter_runner.items.hooks.cache import ThreadCache
from taskiter_runner.items.hooks.keys import Key, Same, SetUp, TooDeep, state_of, version_of
from taskiter_runner.sdk import hooks

BASE = "airflow.providers.amazon.aws.hooks.base_aws.AwsGenericHook"

_PROVIDER = "airflow.providers.amazon."
_DERIVED = ("conn", "resource", "_client", "_transfer_config", "account_id", "waiter_path")
"""What a hook works out from the rest of its state."""
_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_VARIABLES = ("AWS_", "BOTO", "REQUESTS_CA_BUNDLE", "SSL_CERT_", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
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
        self._credentials = hooks.aws_credentials(self._client)
        self._has_handlers = False
        self._has_learnt = self._client.meta.config.retries.get("mode") == "adaptive"
        self.set_up: SetUp | None = None
        """What makes a new one, while an item has this one with an earlier item's credentials."""
        events = self._client.meta.events
        events.register("needs-retry", self._after_attempt)
        events.register("before-sign", self._before_signing)
        for name in _REGISTERING:
            setattr(events, name, self._noting(getattr(events, name)))

    @property
    def is_as_new(self) -> bool:
        if self._has_handlers or self._has_learnt or hooks.aws_credentials(self._client) is not self._credentials:
            return False
        return self._current_attributes() == self._attributes

    def close(self) -> None:
        """Nothing: a response's body may still be being read, and the garbage collector closes the rest."""

    def _after_attempt(self, attempts: int, **_: object) -> None:
        self._has_learnt |= attempts > 1

    def _before_signing(self, signature_version: object, **_: object) -> None:
        self._has_learnt |= "s3express" in str(signature_version)
        is_presigning = str(signature_version).endswith(("-query", "-presign-post"))
        if is_presigning and (set_up := self.set_up) and hasattr(self._credentials, "refresh_needed"):
            with _sharing_models(set_up.hook):
                new = set_up.run()
            self._credentials, self.set_up = hooks.aws_credentials(getattr(new.meta, "client", new)), None
            hooks.set_aws_credentials(self._client, self._credentials)

    def _current_attributes(self) -> list[tuple[str, Same]]:
        parts = (self.made, self._client, self._client.meta.config)
        return [(name, Same(value)) for part in parts for name, value in vars(part).items() if name[0] != "_"]

    def _noting(self, register: Callable[..., Any]) -> Callable[..., Any]:
        def noted(event_name: str, handler: Any = None, *args: Any, **kwargs: Any) -> Any:
            # Each upload and download registers the same few, which act only on its own requests.
            self._has_handlers |= not getattr(handler, "__module__", "").startswith("s3transfer.")
            return register(event_name, handler, *args, **kwargs)

        return noted


def client(cache: ThreadCache, set_up: SetUp) -> Any:
    hook = set_up.hook
    hook.conn_config  # noqa: B018  It looks the connection up, which thereby becomes part of the state.
    try:
        key = set_up.key(state_of(hook, without=_DERIVED)), _surroundings()
    except TooDeep:
        return cache.build(set_up)
    if (kept := cache.take(key)) is None:
        with _sharing_models(hook):
            made = cache.build(set_up)
        if not type(made).__module__.startswith(("botocore.", "boto3.")):
            return made
        try:
            kept = Client(made)
        except AttributeError:  # A release of botocore that we can't look into.
            return made
    else:
        kept.set_up = set_up
    cache.at_end_of_step(lambda has_failed: cache.put(key, kept) if kept.is_as_new else None)
    return kept.made


@contextmanager
def _sharing_models(hook: Any) -> Iterator[None]:
    get_session = hook.get_session

    def with_shared_models(*args: Any, **kwargs: Any) -> Any:
        hooks.share_service_models(session := get_session(*args, **kwargs))
        return session

    is_wrapped = vars(hook).setdefault("get_session", with_shared_models) is with_shared_models
    try:
        yield
    finally:
        if is_wrapped:
            del vars(hook)["get_session"]


def _surroundings() -> Key:
    """Return what boto3 reads when the connection leaves something open."""
    variables = {name: os.environ[name] for name in os.environ if name.upper().startswith(_VARIABLES)}
    return frozenset(variables.items()), *(version_of(variables.get(*each)) for each in _FILES.items())
