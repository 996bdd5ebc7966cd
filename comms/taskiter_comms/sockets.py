"""Whole frames from and to a blocking Unix socket, with the descriptors that travel with them."""

from __future__ import annotations

import os
import socket
from array import array
from collections.abc import Iterator, Sequence

from taskiter_comms.frames import Splitter

_MAX_READ_BYTES = 16 << 20
_ROOM_FOR_A_DESCRIPTOR = socket.CMSG_SPACE(array("i").itemsize)


def receive_frames(sock: socket.socket) -> Iterator[tuple[bytes, list[int]]]:
    """Yield each payload and its descriptors, until the stream ends."""
    splitter = Splitter()
    descriptors: list[int] = []
    while True:
        # Never reading past a frame ties a descriptor to its frame. Waiting for all of it in one system call means
        # competing once for the GIL, not once for every socket buffer.
        size = min(splitter.wanted, _MAX_READ_BYTES)
        data, ancillary, _, _ = sock.recvmsg(size, _ROOM_FOR_A_DESCRIPTOR, socket.MSG_WAITALL)
        for _, _, packed in ancillary:
            for descriptor in array("i", packed):
                os.set_inheritable(descriptor, False)
                descriptors.append(descriptor)
        if not data:
            splitter.end()
            return
        for payload in splitter.feed(data):
            yield payload, descriptors
            descriptors = []


def send_frame(sock: socket.socket, frame: bytes | bytearray, descriptors: Sequence[int] = ()) -> None:
    """Send a frame, and close our copies of the descriptors."""
    try:
        sent = socket.send_fds(sock, [frame], descriptors) if descriptors else 0
        if sent < len(frame):
            sock.sendall(memoryview(frame)[sent:])
    finally:
        close_all(descriptors)


def close_all(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
