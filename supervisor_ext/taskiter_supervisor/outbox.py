"""Where replies go. A thread writes what the socket won't take at once, so a task slow to read holds up nothing."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Iterable
from contextlib import suppress
from queue import SimpleQueue

from taskiter_comms import frames, sockets


class Outbox:
    """Stands in for the socket that the SDK replies on. Any thread may send; the supervisor's own one closes it."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock.dup()  # The SDK closes its own at the end of the stream, whoever is writing.
        self._socket.setblocking(True)
        self._frames: SimpleQueue[tuple[bytes | bytearray, list[int]] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._backlog = 0
        self._this_thread = threading.local()
        self._writer = threading.Thread(target=self._write, name="taskiter-replies", daemon=True)
        self._writer.start()

    @property
    def sent_by_this_thread(self) -> int:
        return int(getattr(self._this_thread, "sent", 0))

    def sendall(self, frame: bytes | bytearray, descriptors: Iterable[int] = ()) -> None:
        frames.check_size(len(frame) - frames.HEADER_BYTES)
        copies = [os.dup(descriptor) for descriptor in descriptors]
        with self._lock:
            written = 0
            if not self._backlog and not copies:
                with suppress(OSError):  # Full, or the task has gone.
                    written = self._socket.send(frame, socket.MSG_DONTWAIT)
            if written < len(frame):
                self._backlog += 1
                self._frames.put((frame[written:] if written else frame, copies))
        self._this_thread.sent = self.sent_by_this_thread + 1

    def sendmsg(self, buffers: Iterable[bytes], ancillary: Iterable[tuple[int, int, Iterable[int]]]) -> None:
        """What `socket.send_fds` calls."""
        self.sendall(b"".join(buffers), [descriptor for _, _, some in ancillary for descriptor in some])

    def close(self) -> None:
        """End the stream both ways. Replies that have not gone out are dropped."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._frames.put(None)
        self._writer.join()
        with self._lock:
            self._socket.close()

    def _write(self) -> None:
        while entry := self._frames.get():
            with suppress(OSError):  # The task has gone.
                sockets.send_frame(self._socket, *entry)
            del entry
            with self._lock:
                self._backlog -= 1
