"""Writes that the server carries out a second time, long after their sender has sent them again and moved on."""

from __future__ import annotations

import random
import re
import threading
import time
from collections.abc import Callable

from taskiter_conformance.proxy import Exchange, Response

_WRITE = re.compile(r"(PUT|POST|DELETE) .*/(taskiter\.[^/]*|return_value)")
_ROWS = re.compile(r"PUT .*/taskiter\.checkpoint\.\w+\.\d+")
_REMOVAL = re.compile(r"DELETE .*/taskiter\.checkpoint")
_PART = 0.4
_TIMEOUT_SECONDS = 1.1
"""A client sends a request again only after it has waited for the answer."""


class LateWrites:
    """For all the tries of a trial. `after` is for the proxy's threads."""

    def __init__(self, seed: int, forward: Callable[[Exchange], Response]) -> None:
        self.landed = 0
        self.has_removed_rows = False
        """Whether the removal of an old checkpoint's header may have hit a newer one."""
        self._draw = random.Random(seed)
        self._forward = forward
        self._lock = threading.Lock()
        self._requests = 0
        self._waiting: list[tuple[int, Exchange]] = []
        """Each lands when the trial has made so many requests."""

    def after(self, exchange: Exchange, response: Response) -> None:
        with self._lock:
            self._requests += 1
            may_land = response.status != 413 and bool(_WRITE.fullmatch(exchange.route))  # A proxy has refused those.
            if is_doubled := may_land and self._draw.random() < _PART:
                self._waiting.append((self._requests + self._draw.choice([2, 5, 12, 25, 50, 1000]), exchange))
        if is_doubled and _ROWS.fullmatch(exchange.route):
            time.sleep(_TIMEOUT_SECONDS)
        self.land(self._requests)

    def land(self, requests: float = float("inf")) -> None:
        """Have the server carry out those that are due, or by default all."""
        with self._lock:
            due = [exchange for at, exchange in self._waiting if at <= requests]
            self._waiting = [each for each in self._waiting if each[0] > requests]
        for exchange in due:
            self.has_removed_rows |= bool(_REMOVAL.fullmatch(exchange.route))
            self.landed += self._forward(exchange).status < 300
