"""An instance is cleared, and finishes again, at every point of a read. test_cleared.py has a real one."""

from itertools import combinations_with_replacement, product

import pytest

from taskiter_runner.inputs.chunks import Chunks
from taskiter_runner.inputs.offsets import OffsetReader, UpstreamChanged

DISTINCT = list(range(12))
REPEATING = [0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 4]


class Upstream:
    """Each statement of the server is a step, and ``events`` says what happens before which."""

    task_id = "upstream"
    knows_instances = was_awaited = True

    def __init__(self, values, events):
        self.values, self.tries, self.running = list(values), [1] * len(values), set()
        self.steps, self.events = 0, events

    def clear(self, index):
        self.values[index] = None
        self.running.add(index)

    def finish(self, index, value):
        self.values[index] = value
        self.tries[index] += 1
        self.running.discard(index)

    def step(self):
        for at, event, *arguments in self.events:
            if at == self.steps:
                event(self, *arguments)
        self.steps += 1
        return [value for value in self.values if value is not None]

    def count_values(self):
        return len(self.step())

    length = count_values

    def fetch(self, part):
        counts_first = part.start is not None and part.stop is not None and part.stop < 0
        stop = max(0, part.stop + self.count_values()) if counts_first else part.stop
        return self.step()[part.start : stop]

    def count_instances(self, unfinished=False):
        self.step()
        return len(self.running if unfinished else self.values)

    def finished_tries(self):
        self.step()
        return {each for each in enumerate(self.tries) if each[0] not in self.running}


def forwards(chunks):
    values = []
    while True:
        try:
            values.append(chunks.stored(len(values)))
        except IndexError:
            return values


def backwards(chunks):
    return [chunks.stored(index) for index in reversed(range(chunks.length()))][::-1]


def in_slices(chunks):
    values = []
    while more := chunks.sliced(slice(len(values), len(values) + 5)):
        values += more
    return values


def outcome(read, values, events):
    try:
        return read(Chunks(OffsetReader(Upstream(values, events)), 3))
    except UpstreamChanged:
        return "failed"


@pytest.mark.parametrize("read", [forwards, backwards, in_slices])
@pytest.mark.parametrize("values", [DISTINCT, REPEATING], ids=["distinct", "repeating"])
def test_a_read_is_exact_or_fails_whenever_an_instance_is_cleared(read, values):
    assert outcome(read, values, []) == values
    for index, (gone, back) in product((0, 3, 8, 11), combinations_with_replacement(range(24), 2)):
        if back - gone != 1:  # No task is cleared and finishes within one statement of the server.
            events = [(gone, Upstream.clear, index), (back, Upstream.finish, index, values[index])]
            result = outcome(read, values, events)
            assert result == values or (result == "failed" and back > gone), (index, gone, back)


@pytest.mark.parametrize("read", [forwards, backwards, in_slices])
def test_one_instance_losing_its_value_as_another_gains_one_gives_no_mixture(read):
    for (loser, winner), at in product([(1, 9), (9, 1)], range(30)):
        before, after = ([None if each == without else each for each in DISTINCT] for without in (winner, loser))
        result = outcome(read, before, [(at, Upstream.finish, loser, None), (at, Upstream.finish, winner, winner)])
        assert result in ("failed", *([each for each in whole if each is not None] for whole in (before, after))), at


@pytest.mark.parametrize("count", range(2, 12))
def test_a_reader_that_stops_halfway_has_seen_no_wrong_value(count):
    for at in range(24):
        seen = outcome(lambda chunks: list(map(chunks.stored, range(count))), DISTINCT, [(at, Upstream.clear, 0)])
        assert seen in ("failed", DISTINCT[:count]), at


def test_a_sequence_that_has_changed_stays_unreadable():
    chunks = Chunks(OffsetReader(upstream := Upstream(DISTINCT, [])), 2)
    assert [chunks.stored(0), chunks.stored(1)] == [0, 1]
    upstream.clear(0)
    for _ in range(2):
        with pytest.raises(UpstreamChanged, match="the values of upstream changed"):
            chunks.stored(2)
        upstream.finish(0, 0)
