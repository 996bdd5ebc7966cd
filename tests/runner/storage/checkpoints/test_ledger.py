import json
import random
import tracemalloc

import pytest
from airflow.sdk.log import mask_secret

from taskiter_runner.core.outcome import Fault
from taskiter_runner.core.outcome_block import FAILED, SUCCESS, OutcomeBlock
from taskiter_runner.storage import segments
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.segments import Cutter, Segment


def rows(indexes, **columns):
    indexes = list(indexes)
    return OutcomeBlock(indexes, **{"states": [SUCCESS] * len(indexes), "fingerprints": [7] * len(indexes), **columns})


def enter(ledger, block):
    ledger.index.set(block.indexes, block.states, ledger.append(block))


@pytest.mark.parametrize("seed", range(20))
def test_the_latest_row_of_each_index_comes_out_in_order(seed):
    draw = random.Random(seed)
    window = range(first := draw.randrange(50), first + 60)
    ledger, expected = Ledger(window), {}
    for _ in range(10):
        indexes, states = draw.choices(window, k=8), draw.choices([SUCCESS, FAILED], k=8)
        values = [draw.choice([None, json.dumps("\t\né" * draw.choice([0, 3, 700, 4000]))]) for _ in indexes]
        enter(ledger, rows(indexes, states=states, values=values))
        expected.update(zip(indexes, zip(states, values, strict=True), strict=True))
    for wanted in (None, SUCCESS, FAILED):
        blocks = ledger.in_order(wanted, "values", most=7)
        found = [pair for each in blocks for pair in zip(each.indexes, each.filled(each.values), strict=True)]
        assert found == [(index, text) for index, (state, text) in sorted(expected.items()) if wanted in (None, state)]


def test_rows_in_any_order_cost_few_decodings_and_come_out_the_same(monkeypatch):
    ledger, decodings, decode = Ledger(range(4000)), [], segments.decode
    monkeypatch.setattr(segments, "decode", lambda data: decodings.append(1) or decode(data))
    for start in range(0, 4000, 200):
        indexes = range(start, start + 200)
        ledger.append(rows(indexes, keys=[f"k{n}" for n in indexes], faults=[Fault("E", str(n)) for n in indexes]))
    shuffled = random.Random(1).sample(range(4000), 4000)
    for start in range(0, 4000, 100):
        block = ledger.gather(some := shuffled[start : start + 100], ["records"])
        assert (block.indexes, block.keys) == (some, [f"k{n}" for n in some])
        assert block.faults == [Fault("E", str(n)) for n in some]
    assert len(decodings) <= 4 * 20


def test_a_secret_that_becomes_known_later_is_masked_in_what_leaves_from_then_on():
    ledger = Ledger(range(2))
    ledger.append(rows([0, 1], labels=["plain", "a late-ledger-secret"]))
    mask_secret("late-ledger-secret")
    assert segments.decode(ledger.encoded(0, "records")[0]).labels == ["plain", "a ***"]
    assert ledger.gather([1]).labels == ["a ***"]


def test_rows_take_no_memory():
    ledger, value = Ledger(range(200)), json.dumps(random.Random(1).randbytes(50_000).hex())
    tracemalloc.start()
    try:
        for index in range(200):
            enter(ledger, rows([index], values=[value]))
        assert tracemalloc.get_traced_memory()[1] < 1_500_000
        assert sum(map(len, ledger.in_order(None, "values"))) == 200
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_every_column_survives_its_segment_and_its_frame():
    block = rows([5, 6, 2], of_arguments=[None, 2**64 - 1, 0], keys=["é山", 3, None], calls=[None, (5, 2), (5, 2)])
    block.values, block.inputs, block.pushes = ["1", None, '"a"'], [None, "{}", None], [None, None, {"k": "1"}]
    buffer = bytearray(b"".join(Segment.of(block).framed()) * 2)[:-1]
    (segment,) = segments.take_framed(buffer)
    (ledger := Ledger(range(9))).restore(segment, block.indexes)
    assert ledger.gather([0, 1, 2]) == block and buffer


@pytest.mark.parametrize("seed", range(10))
def test_a_cutter_gives_each_row_once_in_blocks_of_a_segments_size(monkeypatch, seed):
    monkeypatch.setattr(segments, "MOST_ROWS", 10)
    monkeypatch.setattr(segments, "MOST_BYTES", 100)
    draw, cutter, blocks = random.Random(seed), Cutter(), []
    values = {index: "x" * draw.choice([1, 1, 1, 30, 500]) for index in draw.sample(range(200), 200)}
    for start in range(0, 200, 8):
        blocks += cutter.add(rows([*values][start : start + 8], values=[*values.values()][start : start + 8]))
    blocks += cutter.rest()
    assert sorted(pair for each in blocks for pair in zip(each.indexes, each.values, strict=True)) == sorted(
        values.items()
    )
    for block in blocks:
        assert block.indexes == sorted(block.indexes) and len(block) <= 10
        assert len(block) == 1 or len("".join(block.values)) <= 100
    assert not cutter
