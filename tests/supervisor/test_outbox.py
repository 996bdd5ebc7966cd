import itertools
import socket
from concurrent.futures import ThreadPoolExecutor

from taskiter_comms import frames, sockets
from taskiter_supervisor.outbox import Outbox


def test_replies_of_any_size_arrive_whole_and_never_wait_for_the_reader():
    replies = [frames.encode(id, bytes([id]) * size) for id, size in enumerate([10, 3_000_000, 100, 150_000] * 8)]
    ours, task = socket.socketpair()
    with ours, task, ThreadPoolExecutor(8) as threads:
        outbox = Outbox(ours)
        list(threads.map(outbox.sendall, replies[:16]))  # Nobody reads yet.
        threads.map(outbox.sendall, replies[16:])
        received = [payload for payload, _ in itertools.islice(sockets.receive_frames(task), len(replies))]
        outbox.close()
    assert sorted(received, key=frames.read_id) == [reply[4:] for reply in replies]
