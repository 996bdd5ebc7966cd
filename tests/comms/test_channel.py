"""The threads around the core, with a peer that misbehaves as no real supervisor can be made to."""

import asyncio
import gc
import itertools
import signal
import socket
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue

import pytest
from airflow.sdk.execution_time.comms import CommsDecoder, GetVariable

from taskiter_comms import ChannelClosed, adapter, frames, sockets
from taskiter_comms.calls import Calls
from taskiter_comms.channel import Channel
from taskiter_comms.relay import Relay

ids = itertools.count()


@pytest.fixture
def peer_and_channel():
    ours, peer = socket.socketpair()
    with peer:
        yield peer, Channel(lambda: ours, Calls(2, 3))
        with suppress(OSError):
            peer.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def echoing(peer_and_channel):
    peer, channel = peer_and_channel

    def echo():
        with suppress(OSError):
            for payload, _ in sockets.receive_frames(peer):
                peer.sendall(frames.with_id(payload, frames.read_id(payload)))

    threading.Thread(target=echo, daemon=True).start()
    return channel


def ask(channel):
    frame = frames.encode(id := next(ids), f"request {id}")
    assert channel.call(id, frame, is_read=True).payload == frame[4:]


async def aask(channel):
    frame = frames.encode(id := next(ids), f"request {id}")
    assert (await channel.acall(id, frame, is_read=True)).payload == frame[4:]


class Interrupt(BaseException):
    pass


def at_instruction(number, handler, work):
    """Run ``handler`` as a signal's would be, before the channel's nth instruction. Say whether it got that far."""
    left = number

    def trace(frame, event, _):
        nonlocal left
        if "taskiter_comms" not in frame.f_code.co_filename:
            return None
        frame.f_trace_opcodes = True
        left -= event == "opcode"
        if event == "opcode" and left == 0:
            handler()
        return trace

    before = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 traces instructions only if this was set first.
    sys.settrace(trace)
    try:
        with suppress(Interrupt):
            work()
    finally:
        sys.settrace(before)
    return left <= 0


def interrupt():
    raise Interrupt


@pytest.mark.parametrize("calling", ["sync", "async"])
@pytest.mark.parametrize("handling", ["raises", "calls"])
def test_a_signal_handler_at_any_instruction_of_a_call_harms_no_call(echoing, calling, handling):
    handler = interrupt if handling == "raises" else lambda: ask(echoing)
    work = (lambda: ask(echoing)) if calling == "sync" else lambda: asyncio.run(aask(echoing))
    number = 1
    while at_instruction(number, handler, work):
        ask(echoing)
        number += 1
    assert number > 50


@pytest.mark.parametrize(("which", "handling"), [(signal.SIGALRM, "raises"), (signal.SIGTERM, "calls")])
def test_a_signal_at_any_instruction_of_switching_on_is_handled_and_leaves_a_way_to_the_supervisor(which, handling):
    def supervise(peer):
        for payload, _ in sockets.receive_frames(peer):
            reply = {"type": "VariableResult", "key": "k", "value": "v"}
            peer.sendall(frames.encode(frames.read_id(payload), reply))

    def survives_signal_at(number):
        def handler(*_):
            handled.append(which)
            if handling == "raises":
                raise Interrupt
            assert not comms._thread_lock.locked()  # Or the call would wait for ever.
            assert comms.send(GetVariable(key="k")).value == "v"

        ours, peer = socket.socketpair()
        comms, handled = CommsDecoder(socket=ours), []
        supervisor = threading.Thread(target=supervise, args=(peer,), daemon=True)
        supervisor.start()
        signal.signal(which, handler)
        with ours, peer:
            got_there = at_instruction(
                number, lambda: signal.raise_signal(which), lambda: adapter.switch_on(comms, None)
            )
            assert handled == [which] * got_there and not comms._thread_lock.locked()
            assert comms.send(GetVariable(key="k")).value == "v"
            peer.shutdown(socket.SHUT_RDWR)
            supervisor.join()
        return got_there

    handlers = {each: signal.getsignal(each) for each in (signal.SIGALRM, signal.SIGTERM, signal.SIGINT)}
    try:
        assert next(number for number in itertools.count(1) if not survives_signal_at(number)) > 200
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)


@pytest.mark.parametrize(
    ("last_bytes", "reason"),
    [
        (b"", "the other end has gone"),
        (b"\0\0\0\x09abc", "ended inside a frame"),
        (b"\xff\xff\xff\xff", "over the channel's limit"),
        (b"\0\0\0\x01\xc1", "malformed"),
        (frames.encode(10**12, None), "not in flight"),
        (frames.encode(frames.NO_ID, None), "bytes that are no request"),
    ],
)
def test_a_broken_stream_fails_sent_waiting_and_later_calls_with_the_reason(peer_and_channel, last_bytes, reason):
    peer, channel = peer_and_channel
    with ThreadPoolExecutor(8) as threads:
        waiting = [threads.submit(ask, channel) for _ in range(4)]
        waiting += [threads.submit(asyncio.run, aask(channel)) for _ in range(4)]
        assert len(list(itertools.islice(sockets.receive_frames(peer), 2))) == 2
        peer.sendall(last_bytes)
        peer.shutdown(socket.SHUT_WR)
        for call in waiting:
            with pytest.raises(ChannelClosed, match=reason):
                call.result(30)
    with pytest.raises(ChannelClosed, match=reason):
        ask(channel)


def test_the_loss_is_told_once_with_no_call_in_flight_and_to_a_late_watcher(peer_and_channel):
    peer, channel = peer_and_channel
    told = SimpleQueue()

    def early():
        told.put("early")

    channel.watch(early)
    channel.open()
    peer.shutdown(socket.SHUT_RDWR)
    assert told.get(timeout=30) == "early"
    channel.watch(early)
    channel.watch(lambda: told.put("late"))
    assert told.get(timeout=30) == "late"
    assert told.empty()


def test_a_watcher_that_hangs_does_not_keep_calls_waiting(peer_and_channel):
    peer, channel = peer_and_channel
    release = threading.Event()
    channel.watch(release.wait)
    peer.shutdown(socket.SHUT_RDWR)
    with pytest.raises(ChannelClosed):
        ask(channel)
    release.set()


def test_a_loop_whose_call_was_never_answered_is_not_kept(peer_and_channel):
    peer, channel = peer_and_channel

    async def give_up():
        call = asyncio.create_task(aask(channel))
        await asyncio.to_thread(next, sockets.receive_frames(peer))
        call.cancel()
        return weakref.ref(asyncio.get_running_loop())

    loop = asyncio.run(give_up())
    gc.collect()
    assert loop() is None


def test_a_child_needs_the_key_and_loses_its_stream_with_the_relay(echoing):
    relay = Relay(echoing, ids.__next__)
    with pytest.raises(ChannelClosed):
        ask(Channel(replace(relay.address, key=bytes(32)).connect, Calls(1, 1)))
    child, lost = Channel(relay.address.connect, Calls(1, 1)), threading.Event()
    child.watch(lost.set)
    ask(child)
    relay.close()
    assert lost.wait(30)
    with pytest.raises(ChannelClosed):
        ask(Channel(relay.address.connect, Calls(1, 1)))
