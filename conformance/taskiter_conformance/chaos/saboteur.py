"""Standing between one try and the API server: finding a strike's moment, failing requests, and noting what landed."""

from __future__ import annotations

import base64
import json
import math
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from taskiter_conformance.chaos.journal import Journal, executions_in
from taskiter_conformance.chaos.plan import API_FAULTS, MAPPED_CHUNK, MAPPED_ITEMS, Strike
from taskiter_conformance.proxy import Exchange, Response
from taskiter_runner.storage import segments

_HEADER = r".*/taskiter\.checkpoint"
_CHUNK = rf"{_HEADER}\.\w+\.\d+"
_LAST_HEADER = r".*/taskiter\.ended\.\d+"
_CHECKPOINT = rf"{_HEADER}(\.\w+\.\d+)?"
_REQUESTS = {
    "input": r"GET .*/xcoms/.*/items/.*",
    "fingerprint": r"GET .*/xcoms/.*/shared/.*",
    "mid-write": rf"PUT {_CHUNK}",
    "result": r"POST .*/xcoms/.*/(return_value|taskiter\.share)",
    "page": r"POST .*/xcoms/.*/taskiter\.page\..*",
    "clean-up": rf"DELETE {_CHECKPOINT}",
}
_CHUNKS = {"input": MAPPED_ITEMS // MAPPED_CHUNK, "fingerprint": 4}
_NGINX_REFUSAL = b"<html><head><title>413 Request Entity Too Large</title></head></html>"


@dataclass
class Write:
    sent: float
    answered: float = math.inf
    succeeded: bool = False
    """As far as the task can tell."""


@dataclass
class Traffic:
    writes: list[Write] = field(default_factory=list)
    """Those that store part of a checkpoint."""
    all_writes: list[Write] = field(default_factory=list)
    """Heartbeats aside."""
    stored: set[int] = field(default_factory=set)
    """The items that finished in this try, and are in a chunk of the checkpoint that the server took."""
    stored_steps: set[str] = field(default_factory=set)
    """The executions of a group's steps that are in such a chunk, though their item may not have ended."""
    finished: bool | None = None
    """What the last header that the server took says."""
    removed: bool = False
    """Whether the header was deleted after a request had failed."""
    reported_success: bool = False
    was_hindered_after_success: bool = False
    failed_routes: list[str] = field(default_factory=list)
    refused: list[Exchange] = field(default_factory=list)
    """The writes that were answered with 413."""
    largest_write: int = 0


class Saboteur:
    """`before` and `after` are for the proxy's threads."""

    def __init__(self, strike: Strike | None, journal: Journal, finishes_first: int) -> None:
        self.traffic = Traffic()
        self.reached = threading.Event()
        self.released = threading.Event()
        self.reached_at = math.inf
        self.unanswered: set[int] = set()
        self.after_next_read: Callable[[], None] | None = None
        """Called once, between the server's answer to a read of the cleared upstream and the task's getting it."""
        self._strike = strike
        self._chunks_passed = 0
        self._journal = journal
        self._finishes_first = finishes_first
        self._lock = threading.Lock()
        self._held: Exchange | None = None
        self._failing: set[int] = set()
        self._writes: dict[int, Write] = {}
        self._streams: dict[str, tuple[bytearray, int]] = {}
        """By name, the beginning of a segment that is not whole yet, and how far the stream has got."""

    def reach(self) -> None:
        self.reached_at = time.monotonic()
        self.reached.set()

    def before(self, exchange: Exchange) -> Response | None:
        strike = self._strike
        self.unanswered.add(id(exchange))
        with self._lock:
            self.traffic.reported_success |= _reports_success(exchange)
            if not re.fullmatch("(GET|HEAD) .*|.*/heartbeat", exchange.route):
                self._writes[id(exchange)] = write = Write(exchange.arrived)
                self.traffic.all_writes.append(write)
                self.traffic.largest_write = max(self.traffic.largest_write, len(exchange.body))
                if re.fullmatch(f"PUT {_CHECKPOINT}", exchange.route):
                    self.traffic.writes.append(write)
            if strike is None:
                return None
            if not self.reached.is_set() and self._held is None and self._is_the_moment(strike, exchange):
                if strike.fault in API_FAULTS:
                    self.reach()
                else:
                    self._held = exchange
            if self._refuses(strike, exchange):
                self.traffic.refused.append(exchange)
                self._answered(exchange, succeeded=False)
                return Response(413, _NGINX_REFUSAL, {"content-type": "text/html"})
            if fails := self._fails(strike, exchange):
                self.traffic.failed_routes.append(exchange.route)
                self._failing.add(id(exchange))
            self.traffic.was_hindered_after_success |= self.traffic.reported_success and (
                fails or exchange is self._held
            )
        if exchange is self._held and not strike.lands:
            self._hold()
        if not fails or strike.fault == "lost-reply":
            return None
        self._answered(exchange, succeeded=False)
        if strike.fault == "outage":
            raise ConnectionAbortedError
        return Response(500, b'{"detail": "injected"}')

    def after(self, exchange: Exchange, response: Response) -> None:
        if response.status < 300:
            self._note_landing(exchange)
        if exchange is self._held:
            self._hold()
        if self._strike and re.fullmatch(f"GET .*/xcoms/.*/{self._strike.upstream}/.*", exchange.route):
            with self._lock:
                action, self.after_next_read = self.after_next_read, None
            if action:
                action()
        is_failing = id(exchange) in self._failing
        self._answered(exchange, succeeded=response.status < 300 and not is_failing)
        if is_failing and response.status != 500:
            raise ConnectionAbortedError

    def _is_the_moment(self, strike: Strike, exchange: Exchange) -> bool:
        step = strike.last_step if strike.moment == "after-last" else strike.moment
        if step == "result" and strike.fault == "too-large":
            return bool(re.fullmatch(_REQUESTS["page"], exchange.route))
        if step == "success":
            return _reports_success(exchange)
        if step == "finished":
            return bool(re.fullmatch(f"PUT {_LAST_HEADER}", exchange.route) and _value(exchange).get("finished"))
        if step == "mid-item" or not re.fullmatch(_REQUESTS[step], exchange.route):
            return False
        if step in _CHUNKS and strike.fault == "upstream-cleared":
            self._chunks_passed += 1
            return self._chunks_passed > strike.progress * _CHUNKS[step]
        if step == "clean-up":  # A checkpoint of other inputs is removed too.
            return self.traffic.reported_success
        return step != "mid-write" or len(self._journal("finish")) >= self._finishes_first

    def _refuses(self, strike: Strike, exchange: Exchange) -> bool:
        if strike.fault != "too-large" or not self.reached.is_set():
            return False
        if strike.body_limit is not None:
            return len(exchange.body) > strike.body_limit
        return bool(re.fullmatch(f"PUT {_CHUNK}", exchange.route)) and len(self.traffic.refused) < strike.size

    def _fails(self, strike: Strike, exchange: Exchange) -> bool:
        if strike.fault not in API_FAULTS or strike.fault == "too-large" or not self.reached.is_set():
            return False
        if strike.fault == "outage":
            return time.monotonic() < self.reached_at + strike.size / 2
        return not exchange.route.endswith("/heartbeat") and len(self.traffic.failed_routes) < strike.size

    def _hold(self) -> None:
        if not self.reached.is_set():
            self.reach()
        self.released.wait()

    def _answered(self, exchange: Exchange, *, succeeded: bool) -> None:
        if write := self._writes.get(id(exchange)):
            write.answered, write.succeeded = time.monotonic(), succeeded
        self.unanswered.discard(id(exchange))

    def _note_landing(self, exchange: Exchange) -> None:
        if re.fullmatch(f"PUT ({_HEADER}|{_LAST_HEADER})", exchange.route):
            self.traffic.finished = bool(_value(exchange).get("finished"))
        elif re.fullmatch(f"DELETE {_HEADER}", exchange.route):
            self.traffic.removed = bool(self.traffic.failed_routes)
        elif re.fullmatch(f"PUT {_CHUNK}", exchange.route):
            with self._lock:
                landed = self._landed(exchange)
            values = {*executions_in(repr([segment.decode("values").values for segment in landed]))}
            self.traffic.stored |= {entry.item for entry in self._journal("finish", None) if entry.detail in values}
            # A step's outcome is of no use if that of the step before was given up.
            if not (self.traffic.refused and self._strike and self._strike.body_limit is None):
                self.traffic.stored_steps |= {*executions_in(repr([each.decode("pushes").pushes for each in landed]))}

    def _landed(self, exchange: Exchange) -> list[segments.Segment]:
        """Return the segments that a chunk of the checkpoint has made whole."""
        chunk, name = _value(exchange), exchange.route.rsplit(".", 2)[1]
        if isinstance(stored := chunk["stored"], str):
            try:
                stored = json.loads(Path(stored.removeprefix("file://")).read_bytes())
            except FileNotFoundError:  # The task has given this write up.
                return []
        data = segments.decompressed(base64.b64decode(stored["segments"]))
        buffer, at = self._streams.get(name, (bytearray(), -1))
        if not 0 <= at - chunk["start"] <= len(data):
            if chunk["first"] is None:
                return []
            buffer, at = bytearray(), chunk["first"]
        buffer += data[at - chunk["start"] :]
        self._streams[name] = buffer, chunk["stop"]
        return list(segments.take_framed(buffer))


def _value(exchange: Exchange) -> Any:
    return json.loads(exchange.body)["value"]


def _reports_success(exchange: Exchange) -> bool:
    return exchange.route.endswith("/state") and json.loads(exchange.body)["state"] == "success"
