"""Noticing that items spend most of their time on set-ups that ``reuse_hooks=True`` would save, and saying so."""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from time import monotonic
from typing import Any

from taskiter_runner.items.hooks import clients
from taskiter_runner.items.hooks.cache import ThreadCache, cache_of_step
from taskiter_runner.items.hooks.keys import Key, SetUp, TooDeep, is_object, state_of
from taskiter_runner.sdk.hooks import HookClasses

log = logging.getLogger("taskiter")

FEWEST_ITEMS = 5
FEWEST_SECONDS = 0.5
MOST_ITEMS = 1000
"""After so many it has seen enough, and costs nothing more."""


class Waste:
    """Plain logic, for one thread at a time."""

    def __init__(self) -> None:
        self.items = 0
        self._seen: set[Key] = set()
        self._seconds = 0.0
        self._repeated: Counter[str] = Counter()

    def add(self, seconds: float | None, set_ups: list[tuple[str, Key, float]]) -> str | None:
        """
        Count an item, and return the advice if it is due.

        :param seconds: What the item took, if that is known.
        :param set_ups: For each, the hook's name, what tells it from others, and what it took.
        """
        self.items += 1
        for name, key, spent in set_ups if seconds is not None else ():
            if key in self._seen:
                self._repeated[name] += spent  # type: ignore[assignment]
        self._seen.update(key for _, key, _ in set_ups)
        self._seconds += seconds or 0
        repeated = self._repeated.total()
        if self.items < FEWEST_ITEMS or repeated < max(FEWEST_SECONDS, self._seconds / 2):
            return None
        return (
            f"Items spend {min(1, repeated / self._seconds):.0%} of their time setting up the same "
            f"{self._repeated.most_common(1)[0][0]} and its connection again. ItemPolicy(reuse_hooks=True) lets the "
            "items of a thread share that; reuse_hooks=False silences this"
        )


class Adviser:
    """One for a try, in each of its processes. Any thread may use it."""

    def __init__(self, right_to_advise: int) -> None:
        self._right_to_advise = right_to_advise
        self._waste: Waste | None = Waste()
        self._lock = threading.Lock()
        self._last_ends: dict[ThreadCache, float] = {}

    def time(self, cache: ThreadCache, set_up: SetUp, *, only_if_kept: bool = False) -> Any:
        """:param only_if_kept: Reuse would help only if the hook keeps what the set-up returns."""
        if self._waste is None:
            return set_up.run()
        try:
            key = set_up.key(_plain_state(set_up.hook))
        except TooDeep:
            key = object()
        began, result = monotonic(), cache.build(set_up)
        if not only_if_kept or clients.is_kept_by_hook(set_up, result):
            self._note(cache, set_up.hook, key, monotonic() - began)
        return result

    def time_connecting(self, cache: ThreadCache, set_up: SetUp) -> Any:
        """For an HTTP request, which opens its socket on the way."""
        if self._waste is None:
            return set_up.run()
        _time_sockets()
        key = type(set_up.hook), set_up.hook.base_url
        cache.step_state[_time_sockets] = partial(self._note, cache, set_up.hook, key)
        try:
            return set_up.run()
        finally:
            cache.step_state.pop(_time_sockets, None)

    def _note(self, cache: ThreadCache, hook: object, key: Key, seconds: float) -> None:
        if self not in cache.step_state:
            cache.step_state[self] = set_ups = list[tuple[str, Key, float]]()
            cache.at_end_of_step(lambda has_failed: self._count_item(cache, set_ups))
        cache.step_state[self].append((type(hook).__name__, key, seconds))

    def _count_item(self, cache: ThreadCache, set_ups: list[tuple[str, Key, float]]) -> None:
        """An item's time is that since the end of the thread's last one, so any wait for a turn is part of it."""
        with self._lock:
            if (waste := self._waste) is None:
                return
            last_end, self._last_ends[cache] = self._last_ends.get(cache), monotonic()
            advice = waste.add(last_end and self._last_ends[cache] - last_end, set_ups)
            if advice or waste.items >= MOST_ITEMS:
                self._waste = None
        if advice and HookClasses.current is not None and os.read(self._right_to_advise, 1):
            log.warning(advice)


def _plain_state(hook: object) -> dict[str, Key]:
    """Without reuse, each hook has objects of its own, which would make all hooks look different."""
    return state_of(hook, without=[name for name, value in vars(hook).items() if is_object(value)])


@cache
def _time_sockets() -> None:
    def timed(connect: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(connect)
        def timed_connect(*args: Any, **kwargs: Any) -> Any:
            began, result = monotonic(), connect(*args, **kwargs)
            if (cache := cache_of_step()) is not None and (note := cache.step_state.get(_time_sockets)):
                note(monotonic() - began)
            return result

        return timed_connect

    with suppress(KeyError):
        module = sys.modules["urllib3.connection"]
        for kind in (module.HTTPConnection, module.HTTPSConnection):
            kind.connect = timed(vars(kind)["connect"])
