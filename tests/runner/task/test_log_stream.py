import io
import socket
import threading

import pytest

from taskiter_runner.sdk.log_stream import LogStream


def test_lines_arrive_whole_and_in_order_when_the_reader_falls_behind():
    lines = [b"%d " % number + b"x" * (number % 7 * 50_000) + b"\n" for number in range(60)]
    ours, theirs = socket.socketpair()
    with ours, theirs, io.FileIO(ours.fileno(), "wb", closefd=False) as file:
        writer = threading.Thread(target=lambda: list(map(LogStream(file).write, lines)))
        writer.start()
        writer.join(0.1)
        assert writer.is_alive()
        with theirs.makefile("rb") as reader:
            assert [reader.readline() for _ in lines] == lines
        writer.join()


def test_a_supervisor_that_is_gone_raises_as_with_the_file():
    ours, theirs = socket.socketpair()
    theirs.close()
    with ours, io.FileIO(ours.fileno(), "wb", closefd=False) as file, pytest.raises(BrokenPipeError):
        LogStream(file).write(b"line\n")
