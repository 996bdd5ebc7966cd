import json
import random
import tracemalloc

import pytest

from taskiter_runner.core import fingerprint
from taskiter_runner.storage import rows
from taskiter_runner.storage.ledger import Ledger


def restored(window, *written):
    ledger = Ledger(window)
    assert not ledger.restore("".join(f"{row}\n" for row in written))
    return ledger


@pytest.mark.parametrize("seed", range(20))
def test_the_latest_row_of_each_index_comes_out_in_order(seed):
    draw = random.Random(seed)
    window = range(first := draw.randrange(50), first + 60)

    def row(index):
        return rows.write(index, 1, json.dumps("\t\né" * draw.choice([0, 3, 700, 4000])), None)

    earlier = [(index, row(index)) for index in draw.choices(range(120), k=50)]
    ledger = restored(window, *(text for _, text in earlier))
    expected = {index: text for index, text in earlier if index in window}
    assert ledger.restored == len(expected)
    for _ in range(10):
        batch = [(index, draw.choice([row(index), None])) for index in draw.choices(window, k=8)]
        ledger.append(batch)
        expected.update(batch)
    assert list(ledger.in_order()) == [text for _, text in sorted(expected.items()) if text]


def test_a_row_counts_only_for_its_own_index_and_item():
    ledger = restored(range(3), rows.write(0, 7, "1", None), rows.write(1, 8, rows.SKIPPED, None))
    assert [ledger.kept_state(0, 7), ledger.kept_state(1, 8)] == ["success", "skipped"]
    assert [ledger.kept_state(0, 8), ledger.kept_state(2, 7)] == [None, None]


def test_an_item_without_a_fingerprint_is_never_kept():
    assert restored(range(1), rows.write(0, fingerprint.NONE, "1", None)).kept_state(0, fingerprint.NONE) is None


def test_rows_that_fail_to_be_restored_leave_no_index_pointing_at_other_rows():
    ledger = Ledger(range(2))
    with pytest.raises(ValueError, match="values to unpack"):
        ledger.restore(f"{rows.write(0, 7, '0', None)}\nnonsense\n")
    ledger.append([(1, rows.write(1, 8, "1", None))])
    assert list(ledger.in_order()) == ["0 7 0", "1 8 1"]


def test_rows_take_no_memory():
    ledger, value = Ledger(range(200)), json.dumps("x" * 100_000)
    tracemalloc.start()
    try:
        for index in range(200):
            ledger.append([(index, rows.write(index, 1, value, None))])
        assert sum(1 for _ in ledger.in_order()) == 200
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_a_row_with_a_key_that_airflow_would_refuse_is_not_restored():
    ledger = Ledger(range(2))
    (error,) = ledger.restore("".join(rows.write(n, 7, "1", {"k" * (512 + n): "1"}) + "\n" for n in range(2)))
    assert [ledger.kept_state(index, 7) for index in range(2)] == ["success", None]
    assert "513 characters" in str(error)
