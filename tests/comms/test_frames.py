import itertools
import tracemalloc

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskiter_comms import frames

seeded = settings(derandomize=True, deadline=None, database=None)
payload_lists = st.lists(st.binary(min_size=1, max_size=300), max_size=6)
ids = st.integers(0, 2**63 - 1)


def stream_of(payloads):
    return b"".join(len(payload).to_bytes(4, "big") + payload for payload in payloads)


@seeded
@given(payload_lists, st.data())
def test_any_split_of_the_stream_gives_the_same_frames(payloads, data):
    stream = stream_of(payloads)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    splitter = frames.Splitter()
    pieces = [stream[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(stream)])]
    assert [payload for piece in pieces for payload in splitter.feed(piece)] == payloads
    splitter.end()


@seeded
@given(payload_lists, st.binary(min_size=1, max_size=50), st.data())
def test_a_stream_cut_inside_a_frame_is_an_error_after_the_whole_frames(payloads, last, data):
    partial = stream_of([last])[: data.draw(st.integers(1, len(last) + 3))]
    splitter = frames.Splitter()
    assert splitter.feed(stream_of(payloads) + partial) == payloads
    with pytest.raises(frames.ProtocolError, match="ended inside a frame"):
        splitter.end()


@pytest.mark.parametrize(("size", "error"), [(frames.MAX_FRAME_BYTES + 1, "over the channel's limit"), (0, "empty")])
def test_an_impossible_length_is_refused_from_the_header_alone(size, error):
    with pytest.raises(frames.ProtocolError, match=error):
        frames.Splitter().feed(size.to_bytes(4, "big"))


def test_a_large_announced_length_takes_no_memory_until_the_bytes_come():
    tracemalloc.start()
    try:
        frames.Splitter().feed(frames.MAX_FRAME_BYTES.to_bytes(4, "big") + b"start")
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


@seeded
@given(st.binary(max_size=40))
def test_any_bytes_have_an_id_or_are_a_protocol_error(payload):
    assert isinstance(frames.salvage_id(payload), int)
    try:
        assert isinstance(frames.read_id(payload), int)
    except frames.ProtocolError as error:
        assert "malformed" in str(error)


@seeded
@given(ids, st.binary(max_size=20))
def test_the_id_of_a_malformed_request_is_recovered(id, rest):
    assert frames.salvage_id(b"\x93" + msgspec.msgpack.encode(id) + rest) == id


@seeded
@given(ids, ids, st.dictionaries(st.text(), st.binary()))
def test_a_new_id_leaves_the_rest_of_the_frame_alone(old, new, body):
    assert frames.with_id(frames.encode(old, body, None)[4:], new) == frames.encode(new, body, None)
