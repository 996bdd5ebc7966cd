"""
Any hook: what a set-up adds to its attributes is given to the next hook that does the same set-up.

Nothing is known of such a client, so it is passed on only if its own data is as it was. One that is a session with a
server, as a database's or an FTP server's, never is: what the server remembers can't be seen.
"""

from __future__ import annotations

import gc
import re
import socket
from collections.abc import Mapping
from functools import cached_property, partial
from types import FunctionType, ModuleType
from typing import Any

from taskiter_runner.items.hooks.cache import ThreadCache
from taskiter_runner.items.hooks.keys import Key, SetUp, TooDeep, frozen, is_object, state_of
from taskiter_runner.sdk.isolation import is_data, private_copy

_CLIENT = r"(\w+_)?(conn|connection|client|session|service)"
_GETTER, _PROPERTY = re.compile(rf"_?get_{_CLIENT}"), re.compile(rf"_?{_CLIENT}")
_CLOSERS = ("close", "close_conn", "close_connection", "disconnect", "__exit__")
_SETTINGS = ("headers", "auth", "params", "base_url", "cookies")
"""What an item may set on an HTTP client, which must not go into the next item's requests."""
_MOST_SEARCHED = 5000


def treatment_of(name: str, member: object) -> Any:
    if name == "__init__":
        return construct
    if isinstance(member, cached_property):
        return compute
    if (_PROPERTY if isinstance(member, property) else _GETTER).fullmatch(name):
        return connect
    return close if name in _CLOSERS else None


class Built:
    """The attributes that one set-up has given a hook. A later one gets a copy of the data, and the same objects."""

    def __init__(self, set_up: SetUp, attributes: dict[str, Any]) -> None:
        places = {id(value): place for place, value in _arguments(set_up).items() if _is_mutable(value)}
        self._arguments = {name: places[id(value)] for name, value in attributes.items() if id(value) in places}
        """An argument that the hook only holds on to stays the caller's own."""
        own = {name: value for name, value in attributes.items() if name not in self._arguments}
        self.clients = {name: value for name, value in own.items() if is_object(value)}
        self.is_reusable = not (
            any(map(_is_session, self.clients.values())) or _leads_to(own, {id(set_up.hook), *places})
        )
        self._own = private_copy(own) if self.is_reusable else {}
        self._settings = self._current_settings()

    def give_to(self, set_up: SetUp) -> None:
        arguments = _arguments(set_up)
        vars(set_up.hook).update(private_copy(self._own))
        vars(set_up.hook).update({name: arguments[place] for name, place in self._arguments.items()})

    def is_left_in_order_by(self, hook: Any) -> bool:
        for name, client in self.clients.items():
            if vars(hook).get(name) is not client or _is_closed(client):
                return False
        return self._current_settings() == self._settings

    def close(self) -> None:
        """Nothing: Airflow, too, leaves a hook's client to the garbage collector."""

    def _current_settings(self) -> Key:
        own = [getattr(client, "__dict__", {}) for client in self.clients.values()]
        data = [{name: value for name, value in each.items() if _is_plain(value)} for each in own]
        parts = [*self.clients.values(), *(value for each in own for value in each.values() if is_object(value))]
        of_http = [[getattr(part, name, None) for name in _SETTINGS] for part in parts if "headers" in dir(part)]
        return frozen([data, of_http], looks_inside=False)


def construct(cache: ThreadCache, set_up: SetUp) -> None:
    _reuse(cache, set_up, runs_anyway=False)


def compute(cache: ThreadCache, set_up: SetUp) -> Any:
    """For a cached property."""

    def and_store(hook: Any) -> None:
        vars(hook)[set_up.name] = set_up.function(hook)

    _reuse(cache, set_up._replace(function=and_store), runs_anyway=False, known_as=set_up)
    return vars(set_up.hook)[set_up.name]


def connect(cache: ThreadCache, set_up: SetUp) -> Any:
    """For a method that keeps its client on the hook. It finds that there, and can check that it is still alive."""
    return _reuse(cache, set_up, runs_anyway=True)


def close(cache: ThreadCache, set_up: SetUp) -> Any:
    _lent(cache).pop(id(set_up.hook), None)
    return cache.build(set_up)


def is_kept_by_hook(set_up: SetUp, result: object) -> bool:
    return result is not None and any(value is result for value in vars(set_up.hook).values())


def _reuse(cache: ThreadCache, set_up: SetUp, *, runs_anyway: bool, known_as: SetUp | None = None) -> Any:
    hook, lent = set_up.hook, _lent(cache)
    clients = {id(client) for _, _, built in lent.get(id(hook), ()) for client in built.clients.values()}
    try:
        before = state_of(hook, clients=clients)
        key = (known_as or set_up).key(before)
    except TooDeep:
        return cache.build(set_up)
    built: Built | None = cache.take(key)
    if built is not None:
        built.give_to(set_up)
    result = cache.build(set_up) if runs_anyway or built is None else None
    if built is None or any(vars(hook).get(name) is not client for name, client in built.clients.items()):
        try:
            after = state_of(hook, clients=clients)
            changed = {name: vars(hook)[name] for name in after if name not in before or after[name] != before[name]}
            # A getter that has only counted its calls, say, has built nothing.
            has_built = is_kept_by_hook(set_up, result) or not runs_anyway
            built = Built(set_up, changed) if changed and has_built else None
        except TooDeep:
            built = None
    if built is not None and built.is_reusable:
        lent.setdefault(id(hook), []).append((hook, key, built))
    return result


def _lent(cache: ThreadCache) -> dict[int, list[tuple[Any, Key, Built]]]:
    """By the id of the hook that has it during this step."""
    if Built not in cache.step_state:
        cache.step_state[Built] = {}
        cache.at_end_of_step(partial(_take_back, cache, cache.step_state[Built]))
    return cache.step_state[Built]  # type: ignore[no-any-return]


def _take_back(cache: ThreadCache, lent: dict[int, list[tuple[Any, Key, Built]]], has_failed: bool) -> None:
    """A failed item's clients may be why it failed, so its retry gets new ones."""
    for checkouts in () if has_failed else lent.values():
        if all(built.is_left_in_order_by(hook) for hook, _, built in checkouts):
            for _, key, built in checkouts:
                cache.put(key, built)


def _arguments(set_up: SetUp) -> dict[int | str, Any]:
    return {**dict(enumerate(set_up.args)), **set_up.kwargs}  # type: ignore[dict-item]


def _is_mutable(value: Any) -> bool:
    return is_data(value.__class__) and not isinstance(value, tuple)


def _is_plain(value: Any) -> bool:
    """What a client opens on its first call is an object, in place of None."""
    return value is not None and (isinstance(value, Mapping) or not is_object(value))


def _is_session(client: object) -> bool:
    if hasattr(type(client), "rollback") or hasattr(type(client), "cursor"):
        return True
    parts = [client, *getattr(client, "__dict__", {}).values()]
    return any(issubclass(type(part), socket.socket) or type(part).__module__.startswith("paramiko.") for part in parts)


def _is_closed(client: object) -> bool:
    flags = (getattr(client, name, None) for name in ("closed", "is_closed", "_closed"))
    return any(isinstance(flag, int) and flag for flag in flags)


def _leads_to(attributes: dict[str, Any], ids: set[int]) -> bool:
    """Say whether they hold one of these objects, or any hook: each is part of the item that has made it."""
    from airflow.sdk.bases.hook import BaseHook

    found, seen = list(attributes.values()), set()
    for value in found:  # It grows meanwhile.
        if id(value) in ids or issubclass(type(value), BaseHook):
            return True
        if id(value) not in seen and len(found) < _MOST_SEARCHED and not issubclass(type(value), type | ModuleType):
            seen.add(id(value))
            found += (value.__closure__ or ()) if type(value) is FunctionType else gc.get_referents(value)
    return False
