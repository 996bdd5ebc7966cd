"""Puts a `Channel` behind the SDK's comms object. The SDK still encodes every request and decodes every reply."""

from __future__ import annotations

import atexit
import os
import socket
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from airflow.sdk.execution_time import comms as sdk
from airflow.sdk.execution_time import task_runner

from taskiter_comms import frames, handshake, signals
from taskiter_comms.awaiting import AWAITING
from taskiter_comms.calls import Calls, Reply
from taskiter_comms.channel import Channel
from taskiter_comms.errors import ChannelClosed, LookupAborted
from taskiter_comms.last_words import LastWords
from taskiter_comms.pulse import Limits, Pulse
from taskiter_comms.relay import Address, Relay

# A stock supervisor serves one request at a time, so whatever is sent ahead only delays a last checkpoint.
_STOCK_LIMITS = (2, 4)
_STOCK_CALL_SECONDS = 5

_links: weakref.WeakSet[Link] = weakref.WeakSet()


class Link:
    """A process's way to its supervisor. `send` and `asend` are for any thread, loop or signal handler."""

    def __init__(self, codec: Any, channel: Channel, relay: Relay | None, address: Address) -> None:
        self._codec = codec
        self.channel = channel
        self._relay = relay
        self.address = address
        self.is_supervisor_patched = False
        _links.add(self)

    @classmethod
    def of_task(cls, codec: Any, sock: socket.socket, limits: tuple[int, int] = _STOCK_LIMITS) -> Link:
        channel = Channel(lambda: sock, Calls(*limits))
        relay = Relay(channel, codec.id_counter.__next__)
        channel.watch(relay.close)
        channel.open()
        return cls(codec, channel, relay, relay.address)

    @classmethod
    def of_child(cls, codec: Any, address: Address) -> Link:
        return cls(codec, Channel(address.connect, Calls(*_STOCK_LIMITS)), None, address)

    def send(self, msg: Any) -> Any:
        if (wait := AWAITING.get()) is not None:
            return wait(self.asend(msg))
        id, frame = self._encode(msg)
        with _lookups_abort(msg):
            return self._decode(self.channel.call(id, frame, is_read=_is_read(msg)))

    async def asend(self, msg: Any) -> Any:
        id, frame = self._encode(msg)
        with _lookups_abort(msg):
            return self._decode(await self.channel.acall(id, frame, is_read=_is_read(msg)))

    def shared_memory(self, body: dict[str, Any]) -> int | None:
        """Ask the supervisor for some, and return its descriptor. None if the supervisor is not patched."""
        if not self.is_supervisor_patched:
            return None
        id = next(self._codec.id_counter)
        descriptors = self.channel.call(id, frames.encode(id, body), is_read=False).descriptors
        return descriptors[0] if descriptors else None

    def close_relay(self) -> None:
        if self._relay is not None:
            self._relay.close()

    def become_child(self) -> None:
        """After a fork, leave the parent's sockets to the parent. The first call connects to the task's relay."""
        self.channel.disown()
        if self._relay is not None:
            self._relay.disown()
        self._relay = None
        self.channel = Channel(self.address.connect, Calls(*_STOCK_LIMITS))

    def _encode(self, msg: Any) -> tuple[int, bytearray]:
        request = self._codec._make_frame(msg)
        frame = request.as_bytes()
        frames.check_size(len(frame) - frames.HEADER_BYTES)
        return request.id, frame

    def _decode(self, reply: Reply) -> Any:
        response = self._codec._from_frame(self._codec.resp_decoder.decode(reply.payload))
        if isinstance(response, sdk.SentFDs):
            response.fds = reply.descriptors
        return response


def _is_read(msg: Any) -> bool:
    return type(msg).__name__.startswith("Get")


@contextmanager
def _lookups_abort(msg: Any) -> Iterator[None]:
    try:
        yield
    except ChannelClosed as error:
        if isinstance(msg, sdk.GetVariable | sdk.GetConnection):
            raise LookupAborted(str(error)) from None
        raise


def _link_of(comms: Any) -> Link | None:
    return getattr(type(comms), "_taskiter_link", None)


def current_link() -> Link | None:
    return _link_of(getattr(task_runner, "SUPERVISOR_COMMS", None))


def switch_on(comms: Any, on_lost: Callable[[], object] | None) -> None:
    in_process = hasattr(comms, "supervisor")
    with signals.handlers_put_off():  # Halfway, neither the SDK's socket nor the channel would work.
        link = _link_of(comms) or (_take_over_in_process(comms) if in_process else _take_over(comms))
        if on_lost is not None and not in_process:  # Under dag.test() the stream ends with every task.
            link.channel.watch(on_lost)


def last_words(comms: Any, heading: str, lines: int) -> LastWords | None:
    """None if the supervisor does not keep any."""
    descriptor = _shared_memory(comms, type=handshake.LAST_WORDS, heading=heading, lines=lines)
    return None if descriptor is None else LastWords(descriptor)


def pulse(comms: Any, limits: Limits) -> Pulse | None:
    """None if the supervisor does not watch one."""
    descriptor = _shared_memory(comms, type=handshake.PULSE, limits=limits)
    return None if descriptor is None else Pulse(descriptor)


def _shared_memory(comms: Any, **body: Any) -> int | None:
    return link.shared_memory(body) if (link := _link_of(comms)) else None


def connect_child(address: Address) -> None:
    link = current_link()
    if link is None or link.address != address:
        comms: Any = _new_codec()
        _attach(comms, Link.of_child(comms, address))
        task_runner.SUPERVISOR_COMMS = comms
        task_runner.reinit_supervisor_comms()  # With the comms set, this only redirects the logs.


def _take_over(comms: Any) -> Link:
    # A stock call on another thread gets the time to finish.
    locked = comms._thread_lock.acquire(timeout=_STOCK_CALL_SECONDS)
    if not locked:
        raise RuntimeError(
            "Another thread of this task has been waiting for the supervisor since before the iteration began; "
            "don't call Airflow from threads that the Dag file starts"
        )
    try:
        sock = comms.socket.dup()
        sock.setblocking(True)
        if comms.socket.fileno() == 0:
            comms.socket.detach()
            with open(os.devnull, "r+b") as nothing:
                os.dup2(nothing.fileno(), 0)
        else:
            comms.socket.close()
        limits = _STOCK_LIMITS
        if is_offered := os.environ.pop(handshake.OFFER_VARIABLE, None) == handshake.VERSION:
            sock.sendall(frames.encode(frames.NO_ID, {"type": handshake.HELLO}))
            limits = (handshake.MAX_READS, handshake.MAX_REQUESTS)
        link = Link.of_task(comms, sock, limits)
        link.is_supervisor_patched = is_offered
        return _attach(comms, link)
    finally:
        comms._thread_lock.release()


def _take_over_in_process(comms: Any) -> Link:
    from taskiter_comms import in_process

    return _attach(comms, Link.of_task(_new_codec(), in_process.connect(comms.supervisor)))


def _new_codec() -> Any:
    with socket.socket(socket.AF_UNIX) as unused:
        return sdk.CommsDecoder(socket=unused)


def _attach(comms: Any, link: Link) -> Link:
    # The SDK's classes have slots, and callers hold the object itself: only a change of its class reaches them all.
    members = {"__slots__": (), "_taskiter_link": link, "send": link.send, "asend": link.asend}
    comms.__class__ = type(type(comms).__name__, (type(comms),), members)
    return link


def _after_fork() -> None:
    for link in _links:
        link.become_child()


def _at_exit() -> None:
    for link in _links:
        link.close_relay()


os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)
