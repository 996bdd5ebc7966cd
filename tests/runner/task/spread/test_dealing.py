"""Whose each item is, and reading the shares' rows back as one sequence."""

import random
from bisect import bisect_left

import pytest

from taskiter_runner.core.extent import Selection, selected
from taskiter_runner.core.outcome_block import SUCCESS, OutcomeBlock
from taskiter_runner.inputs.items import Items
from taskiter_runner.storage.results import pieces
from taskiter_runner.storage.results.format import marked
from taskiter_runner.storage.results.merging import reader_of
from taskiter_runner.storage.row_index import RowIndex
from taskiter_runner.task.spread.dealing import dealt, in_runs


def items_of(values, **more):
    return Items(len(values), lambda indexes: (({"row": values[at]}, (), None) for at in indexes), **more)


@pytest.mark.parametrize("across", [2, 3, 4, 7, 40])
@pytest.mark.parametrize("total", [0, 1, 6, 100, 1023, 5000, 300_001])
def test_each_index_has_one_share_and_their_sizes_are_even(across, total):
    shares = [in_runs(number, across, total) for number in range(across)]
    assert sum(int.from_bytes(share.mask) for share in shares) == int.from_bytes(b"\1" * total)
    assert max(map(len, shares)) - min(map(len, shares)) <= max(1, total / across / 100)
    assert selected(0, total, shares[1].packed).mask == shares[1].mask


@pytest.mark.parametrize("total", [400, 2000, 50_000])
@pytest.mark.parametrize("where", ["first", "middle", "every fourth"])
def test_slow_items_are_shared_evenly(total, where):
    slow = {"first": range(total // 10), "middle": range(total // 3, total // 2), "every fourth": range(0, total, 4)}
    work = [sum(100 if index in slow[where] else 1 for index in in_runs(number, 4, total)) for number in range(4)]
    assert max(work) <= 1.25 * sum(work) / 4


@pytest.mark.parametrize("is_inherited", [False, True])
def test_a_keyed_item_stays_in_its_share_when_the_input_shifts(is_inherited):
    def ids_by_share(ids):
        items = items_of(
            [{"id": each} for each in ids], origin=(is_inherited and (lambda at: (f"k{ids[at]}", None))) or None
        )
        key = None if is_inherited else "{prefix}/{row[id]:>5}"
        return [{ids[at] for at in dealt(number, 4, items, key, lambda: None)} for number in range(4)]

    before, after = ids_by_share(range(1000)), ids_by_share(random.Random(1).sample(range(-50, 900), 950))
    assert all(then & set(range(900)) == now & set(range(900)) for then, now in zip(before, after, strict=True))
    assert sum(map(len, before)) == 1000 and min(map(len, before)) > 200


def test_an_item_whose_key_cannot_be_made_has_a_share_all_the_same():
    items = items_of([{"id": 1}, {}, None, {"id": 2}])
    assert sorted(at for number in range(3) for at in dealt(number, 3, items, "{row[id]}", lambda: None)) == [
        0,
        1,
        2,
        3,
    ]


def test_a_share_waits_for_no_row_of_another():
    index = RowIndex(Selection(bytes([0, 1, 1, 0, 0, 1, 0])))
    found = [index.first_without_row()]
    for at in (2, 1, 5):
        index.set([at], [SUCCESS], [0])
        found.append(index.first_without_row())
    assert found == [1, 1, 5, 7]


@pytest.mark.parametrize("seed", range(20))
def test_the_rows_of_shares_read_as_one_sequence_however_they_are_asked_for(seed):
    chance, links, rows = random.Random(seed), [], []
    passes, across = 1 + (seed % 4 == 0), chance.choice([2, 3, 9])
    for loop_pass in range(passes):
        owners = {index: chance.randrange(across) for index in range(200) if chance.random() < 0.8}
        values = {index: f'"{loop_pass} {index}"' for index in owners if chance.random() < 0.9}
        rows += values.items()
        for share in range(across):
            own = [index for index in owners if owners[index] == share]
            while some := own[: chance.choice([1, 5, 100])]:
                own, block = own[len(some) :], OutcomeBlock(some, values=[*map(values.get, some)])
                links += marked(pieces.inline_links("t", block, "values"), share=share, loop_pass=loop_pass)
    reader = reader_of(links, lambda *_: None, "values")
    assert (reader.length, list(reader.texts())) == (len(rows), rows)
    for position in [*range(len(rows)), *chance.sample(range(len(rows)), 50)]:
        block, at = reader.at(position)
        assert (block.indexes[at], block.values[at]) == rows[position]
    for start in chance.sample(range(210), 20 * (passes == 1)):
        indexes = [index for index, _ in rows]
        found = [index for block in reader.between(range(start, start + 30)) for index in block.indexes]
        assert found == indexes[bisect_left(indexes, start) : bisect_left(indexes, start + 30)]
        assert reader.text_of(start) == dict(rows).get(start)
