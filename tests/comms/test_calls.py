import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from taskiter_comms.calls import Call, Calls, Reply
from taskiter_comms.frames import ProtocolError

steps = st.lists(st.tuples(st.sampled_from(["read", "write", "send", "answer", "abandon"]), st.integers(0, 99)))


def call(id, is_read, deliver=print):
    return Call(id, str(id).encode(), is_read, deliver)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(steps.filter(lambda steps: len(steps) > 3))
def test_each_caller_gets_its_own_reply_in_any_order_and_at_any_cancellation_point(steps):
    calls, made, outcomes, sent, in_flight = Calls(2, 3), [], [], [], []
    never_to_send, not_to_hear = set(), set()

    def send():
        if frame := calls.next_frame():
            sent.append(int(frame))
            in_flight.append(int(frame))
        assert len(in_flight) <= 3
        assert sum(made[id].is_read for id in in_flight) <= 2
        return frame

    def answer(choice):
        id = in_flight.pop(choice % len(in_flight))
        calls.answered(id).settle(Reply(str(id).encode(), []))

    for step, choice in steps:
        if step in ("read", "write"):
            outcomes.append([])
            made.append(call(len(made), step == "read", outcomes[-1].append))
            calls.add(made[-1])
        elif step == "send":
            send()
        elif step == "answer" and in_flight:
            answer(choice)
        elif step == "abandon" and made:
            id = choice % len(made)
            made[id].abandon()
            never_to_send |= {id} - {*sent}
            not_to_hear |= set() if outcomes[id] else {id}
    while send() or in_flight:
        answer(0)

    assert outcomes == [[] if id in not_to_hear else [Reply(str(id).encode(), [])] for id in range(len(made))]
    assert sorted(sent) == sorted({*range(len(made))} - never_to_send)
    for position, id in enumerate(sent):
        passed = [earlier for earlier in sent[position:] if earlier < id]
        assert not passed or (not made[id].is_read and all(made[earlier].is_read for earlier in passed))
    assert calls.take_all() == []


def test_a_write_goes_out_while_reads_fill_their_share():
    calls = Calls(1, 2)
    for id, is_read in enumerate([True, True, False]):
        calls.add(call(id, is_read))
    assert list(iter(calls.next_frame, None)) == [b"0", b"2"]


def test_a_second_reply_to_one_request_is_an_error():
    calls = Calls(1, 1)
    calls.add(call(7, True))
    calls.next_frame()
    calls.answered(7)
    with pytest.raises(ProtocolError, match="request 7, which is not in flight"):
        calls.answered(7)
