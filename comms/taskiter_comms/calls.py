"""
Which request goes next and whose reply has come, with no I/O.

- Calls go out in the order they were added, except that a write passes reads that wait for room.
- A call that was abandoned before its turn is never sent.
- A call that was sent keeps its place until its reply comes, abandoned or not, so no reply can reach another call.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from taskiter_comms.frames import NO_ID, ProtocolError


class Reply(NamedTuple):
    payload: bytes
    descriptors: list[int]


Outcome = Reply | str
"""A reply, or the reason why none will come."""


class Call:
    """One request. Any thread may abandon it; ``deliver`` must not block, and must bear being called twice."""

    __slots__ = ("_deliver", "frame", "id", "is_read")

    def __init__(self, id: int, frame: bytes | bytearray, is_read: bool, deliver: Callable[[Outcome], None]) -> None:
        self.id = id
        self.frame: bytes | bytearray | None = frame
        self.is_read = is_read
        self._deliver: Callable[[Outcome], None] | None = deliver

    def abandon(self) -> None:
        self.frame = self._deliver = None

    def settle(self, outcome: Outcome) -> bool:
        """Hand the outcome to the caller, and return whether there still was one."""
        deliver = self._deliver
        if deliver is not None:
            deliver(outcome)
        return deliver is not None


class Calls:
    """The calls that wait and those in flight. For one thread at a time."""

    def __init__(self, max_reads: int, max_requests: int) -> None:
        self._max_reads = max_reads
        self._max_requests = max_requests
        self._turns = itertools.count()
        self._reads: deque[tuple[int, Call]] = deque()
        self._writes: deque[tuple[int, Call]] = deque()
        self._in_flight: dict[int, Call] = {}
        self._reads_in_flight = 0

    @property
    def any_waiting(self) -> bool:
        return bool(self._reads or self._writes)

    def add(self, call: Call) -> None:
        (self._reads if call.is_read else self._writes).append((next(self._turns), call))

    def next_frame(self) -> bytes | bytearray | None:
        """Return the frame to send now, if there is one and room for it. Its call is then in flight."""
        while len(self._in_flight) < self._max_requests:
            open_lanes = (self._writes, self._reads) if self._reads_in_flight < self._max_reads else (self._writes,)
            lane = min(filter(None, open_lanes), key=lambda lane: lane[0][0], default=None)
            if lane is None:
                break
            _, call = lane.popleft()
            frame, call.frame = call.frame, None
            if frame is not None:
                self._in_flight[call.id] = call
                self._reads_in_flight += call.is_read
                return frame
        return None

    def answered(self, id: int) -> Call:
        """Return the call that a reply belongs to, and free its place."""
        if id == NO_ID:
            raise ProtocolError("the supervisor was sent bytes that are no request; the task's log says more")
        call = self._in_flight.pop(id, None)
        if call is None:
            raise ProtocolError(f"a reply came for request {id}, which is not in flight")
        self._reads_in_flight -= call.is_read
        return call

    def take_all(self) -> list[Call]:
        calls = [*self._in_flight.values(), *(call for _, call in (*self._reads, *self._writes))]
        for held in (self._in_flight, self._reads, self._writes):
            held.clear()
        self._reads_in_flight = 0
        return calls
