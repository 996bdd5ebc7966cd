"""One socket shared by any number of callers: two threads own it, and replies are matched by id."""

from __future__ import annotations

import _thread
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from taskiter_comms import frames, sockets
from taskiter_comms.calls import Call, Calls, Outcome, Reply
from taskiter_comms.errors import ChannelClosed
from taskiter_comms.loops import _LoopQueues

_HEAD_START_SECONDS = 0.2


class Channel:
    """
    Sends request frames and returns their replies.

    `call` and `acall` are for any thread, loop or signal handler. They take no lock and never touch the socket, so an
    exception at any point in them harms no other call. Only the writer and the reader take ``_lock``.
    """

    def __init__(self, connect: Callable[[], socket.socket], calls: Calls) -> None:
        self._connect = connect
        self._calls = calls
        self._lock = threading.Lock()
        self._inbox: SimpleQueue[Call | None] = SimpleQueue()  # None only wakes the writer.
        self._loops = _LoopQueues()
        self._opening = threading.Lock()
        self._socket: socket.socket | None = None
        self._watchers: dict[Callable[[], object], threading.Lock] = {}
        self._ending = False
        self._lost: str | None = None

    def call(self, id: int, frame: bytes | bytearray, *, is_read: bool) -> Reply:
        outcomes: SimpleQueue[Outcome] = SimpleQueue()
        call = Call(id, frame, is_read, outcomes.put)
        try:
            self._submit(call)
            return _reply(outcomes.get())
        finally:
            call.abandon()

    async def acall(self, id: int, frame: bytes | bytearray, *, is_read: bool) -> Reply:
        outcome, deliver = self._loops.expect()
        call = Call(id, frame, is_read, deliver)
        try:
            self._submit(call)
            return _reply(await outcome)
        finally:
            call.abandon()

    def open(self) -> None:
        """Connect and start the threads, unless that has been done. The first call does it too."""
        if not self._opening.locked():
            # Unlike Thread.start, this takes no lock, and an interrupted caller leaves nothing half done.
            _thread.start_new_thread(self._open, ())

    def watch(self, on_lost: Callable[[], object]) -> None:
        """Have ``on_lost`` called once, on a thread of its own, when the stream ends or if it has. For any thread."""
        self._watchers.setdefault(on_lost, threading.Lock())
        if self._ending:
            self._tell_watchers()

    def disown(self) -> None:
        """In a forked child, close the copy of the parent's socket."""
        if self._socket is not None:
            self._socket.close()

    def _submit(self, call: Call) -> None:
        self.open()
        if self._lost is None:
            self._inbox.put(call)
        if self._lost is not None:  # Asked again, as the inbox may have been emptied for the last time just before.
            call.settle(self._lost)

    def _open(self) -> None:
        if not self._opening.acquire(blocking=False):
            return
        try:
            sock = self._socket = self._connect()
            sock.setblocking(True)
            writer = threading.Thread(target=self._write, args=(sock,), name="taskiter-channel-writer", daemon=True)
            reader = threading.Thread(
                target=self._read, args=(sock, writer), name="taskiter-channel-reader", daemon=True
            )
            writer.start()
            reader.start()
        except Exception as error:
            self._end(f"it could not be opened: {error}")

    def _write(self, sock: socket.socket) -> None:
        try:
            while self._lost is None:
                self._admit(self._inbox.get())
                while frame := self._next_frame():
                    sock.sendall(frame)
        except OSError:
            pass  # The reader takes the replies that did arrive, and then finds the end of the stream.
        finally:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _admit(self, call: Call | None) -> None:
        if call is not None:
            with self._lock:
                if self._lost is None:
                    self._calls.add(call)
                else:
                    call.settle(self._lost)

    def _next_frame(self) -> bytes | bytearray | None:
        with self._lock:
            return self._calls.next_frame()

    def _read(self, sock: socket.socket, writer: threading.Thread) -> None:
        reason = "the other end has gone"
        try:
            for payload, descriptors in sockets.receive_frames(sock):
                self._match(Reply(payload, descriptors))
                del payload  # It may be large, and the next frame long in coming.
        except Exception as error:
            reason = str(error) or repr(error)
        self._end(reason)
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
        writer.join()
        sock.close()

    def _match(self, reply: Reply) -> None:
        id = frames.read_id(reply.payload)
        with self._lock:
            call = self._calls.answered(id)
            if self._calls.any_waiting:
                self._inbox.put(None)
        if not call.settle(reply):
            sockets.close_all(reply.descriptors)

    def _end(self, reason: str) -> None:
        self._ending = True
        with suppress(RuntimeError):  # No thread can start, as at interpreter shutdown.
            # The watchers go first, so that a failed call is seen as part of a stop and not as an item's own failure.
            for thread in self._tell_watchers():
                thread.join(_HEAD_START_SECONDS)
        with self._lock:
            self._lost = reason
            calls = self._calls.take_all()
        for call in calls:
            call.settle(reason)
        with suppress(Empty):
            while True:
                self._admit(self._inbox.get_nowait())
        self._inbox.put(None)

    def _tell_watchers(self) -> list[threading.Thread]:
        threads = [
            threading.Thread(target=on_lost, name="taskiter-channel-lost", daemon=True)
            for on_lost, once in self._watchers.copy().items()
            if once.acquire(blocking=False)
        ]
        for thread in threads:
            thread.start()
        return threads


def _reply(outcome: Outcome) -> Reply:
    if isinstance(outcome, str):
        raise ChannelClosed(f"The channel to the supervisor is closed: {outcome}")
    return outcome
