"""Gives each child process a socket of its own, and passes its requests on through this process's channel."""

from __future__ import annotations

import hmac
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from taskiter_comms import frames, sockets
from taskiter_comms.channel import Channel
from taskiter_comms.errors import ChannelClosed

_KEY_BYTES = 32
_KEY_SECONDS = 30


@dataclass(frozen=True)
class Address:
    """Where a child process reaches its task's channel. It can be pickled; whoever holds it can act as the task."""

    path: str
    key: bytes = field(repr=False)

    def connect(self) -> socket.socket:
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.setblocking(True)
            sock.connect(self.path)
            sock.sendall(self.key)
        except OSError:
            sock.close()
            raise
        return sock

    @contextmanager
    def inheritable_socket(self) -> Iterator[int]:
        """Yield an inheritable descriptor, on which one child can speak Airflow's own protocol."""
        with self.connect() as sock:
            sock.set_inheritable(True)
            try:
                yield sock.fileno()
            finally:
                _hang_up(sock)  # Other children that started meanwhile hold copies.


class Relay:
    """
    To a child, this is a stock supervisor: one thread serves its requests in order.

    Any thread may call `close`.
    """

    def __init__(self, channel: Channel, next_id: Callable[[], int]) -> None:
        self._channel = channel
        self._next_id = next_id
        self._children: set[socket.socket] = set()
        self._closed = False
        # Linux's abstract names leave no file behind when the task is killed.
        folder = "\0" if sys.platform == "linux" else "/tmp/"
        self.address = Address(f"{folder}taskiter-{os.urandom(12).hex()}", os.urandom(_KEY_BYTES))
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(True)
        self._listener.bind(self.address.path)
        self._listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._accept, name="taskiter-relay", daemon=True).start()

    def close(self) -> None:
        """End every child's stream, and take no more children."""
        self._closed = True
        for sock in (self._listener, *self._children.copy()):
            _hang_up(sock)
        if not self.address.path.startswith("\0"):
            with suppress(OSError):
                os.unlink(self.address.path)

    def disown(self) -> None:
        """In a forked child, close the copies of the parent's sockets."""
        for sock in (self._listener, *self._children):
            sock.close()

    def _accept(self) -> None:
        pause = threading.Event()
        with self._listener:
            while not self._closed:
                try:
                    sock, _ = self._listener.accept()
                except OSError:  # Closed, or out of descriptors for now.
                    pause.wait(0.05)
                    continue
                self._children.add(sock)
                try:
                    threading.Thread(target=self._serve, args=(sock,), name="taskiter-relay-child", daemon=True).start()
                except RuntimeError:  # Out of threads: that child's calls fail, and the next may be luckier.
                    self._drop(sock)

    def _serve(self, sock: socket.socket) -> None:
        try:
            if not self._closed and self._has_key(sock):
                for payload, descriptors in sockets.receive_frames(sock):
                    sockets.close_all(descriptors)
                    self._pass_on(sock, payload)
        except (OSError, ChannelClosed, frames.ProtocolError):
            pass  # The child learns of it from the end of its stream.
        finally:
            self._drop(sock)

    def _has_key(self, sock: socket.socket) -> bool:
        sock.settimeout(_KEY_SECONDS)
        key = sock.recv(_KEY_BYTES)
        sock.setblocking(True)
        return hmac.compare_digest(key, self.address.key)

    def _pass_on(self, sock: socket.socket, payload: bytes) -> None:
        their_id, our_id = frames.read_id(payload), self._next_id()
        # Counted as a read, so that children never take the room kept for the task's own writes.
        reply = self._channel.call(our_id, frames.with_id(payload, our_id), is_read=True)
        sockets.send_frame(sock, frames.with_id(reply.payload, their_id), reply.descriptors)

    def _drop(self, sock: socket.socket) -> None:
        self._children.discard(sock)
        _hang_up(sock)
        sock.close()


def _hang_up(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
