"""``HttpHook``: each call keeps its new session, with its own headers and cookies. Only the open sockets are reused."""

from __future__ import annotations

from typing import Any

from taskiter_runner.items.hooks.cache import ThreadCache
from taskiter_runner.items.hooks.keys import SetUp, TooDeep, frozen

BASE = "airflow.providers.http.hooks.http.HttpHook"


def treatment_of(name: str, member: object) -> Any:
    return session if name == "get_conn" else None


class Sockets:
    """The connection pools of one of requests' adapters. They are safe for several sessions and threads at once."""

    def __init__(self, adapter: Any) -> None:
        self._direct, self._by_proxy = adapter.poolmanager, adapter.proxy_manager

    def give_to(self, adapter: Any) -> None:
        adapter.poolmanager, adapter.proxy_manager = self._direct, self._by_proxy

    def close(self) -> None:
        for pools in (self._direct, *self._by_proxy.values()):
            pools.clear()


def session(cache: ThreadCache, set_up: SetUp) -> Any:
    hook, made = set_up.hook, cache.build(set_up)
    for adapter in set(getattr(made, "adapters", {}).values()) - {getattr(hook, "adapter", None)}:
        try:
            # Some ways of logging in hold for the socket, and not for the request.
            login = hook.http_conn_id, type(made.auth), getattr(made.auth, "username", None), made.verify, made.cert
            schemes = [scheme for scheme, mounted in made.adapters.items() if mounted is adapter]
            key = type(hook), type(adapter), frozen((login, schemes, adapter.poolmanager.connection_pool_kw))
        except (AttributeError, TooDeep):  # An adapter of another kind.
            continue
        sockets = cache.take(key) or Sockets(adapter)
        sockets.give_to(adapter)
        cache.put(key, sockets)
    return made
