import json
import random
import tracemalloc

import pytest
from taskiter_runner.storage.earlier import Earlier

from taskiter_runner.core import fingerprint
from taskiter_runner.core.key_table import KeyTable
from taskiter_runner.core.keys import Item
from taskiter_runner.storage import notes, rows
from taskiter_runner.storage.ledger import Ledger


def row(index, fingerprint=7, value="1", **note):
    return rows.with_note(rows.write(index, fingerprint, value, None), *notes.encode([notes.Note(**note)]))


def restored(window, *written):
    earlier = Earlier(Ledger(window))
    assert not earlier.restore("".join(f"{each}\n" for each in written))
    return earlier


def state(earlier, index, fingerprint=7, key=None):
    return earlier.kept_state(Item(index, {}, (), key=key), fingerprint)


@pytest.mark.parametrize("seed", range(20))
def test_the_latest_row_of_each_index_comes_out_in_order(seed):
    draw = random.Random(seed)
    window = range(first := draw.randrange(50), first + 60)
    ledger, expected = Ledger(window), {}
    for _ in range(10):
        indexes, states = draw.choices(window, k=8), draw.choices(["success", "failed"], k=8)
        written = [row(index, 1, json.dumps("\t\né" * draw.choice([0, 3, 700, 4000]))) for index in indexes]
        ledger.append(indexes, states, written)
        expected.update(zip(indexes, zip(states, written, strict=True), strict=True))
    for wanted in (None, "success", "failed"):
        found = [(index, text) for index, (each, text) in sorted(expected.items()) if wanted in (None, each)]
        assert list(ledger.in_order(wanted)) == found


def test_a_row_counts_only_for_its_own_index_and_item():
    earlier = restored(range(3), rows.write(0, 7, "1", None), rows.write(1, 8, rows.SKIPPED, None))
    assert [state(earlier, 0), state(earlier, 1, 8)] == ["success", "skipped"]
    assert [state(earlier, 0, 8), state(earlier, 2)] == [None, None]


def test_a_row_with_a_key_counts_wherever_that_key_stands_and_for_no_other():
    earlier = restored(range(2), row(0, key="a"), row(50, key="b"))
    assert [state(earlier, 1, key="a"), state(earlier, 0, key="b")] == ["success", "success"]
    assert [state(earlier, 0, key="c"), state(earlier, 0), state(earlier, 0, 8, key="a")] == [None, None, None]


def test_a_row_from_before_the_task_had_keys_counts_in_its_place():
    assert state(restored(range(1), row(0)), 0, key="a") == "success"


@pytest.mark.parametrize("key", [None, "a"])
def test_a_later_failure_overrides_a_success_and_stands_only_if_it_is_held(key):
    earlier = restored(range(1), row(0, key=key, try_number=1), row(0, value=rows.FAILED, key=key, try_number=2))
    states = []
    for earlier.holds_failures_up_to in (0, 1, 2):
        states.append(state(earlier, 0, key=key))
    assert states == [None, None, "failed"]


def test_what_is_withdrawn_stays_so_in_a_try_that_resumes():
    ledger = Ledger(range(5))
    failures = [row(index, value=rows.FAILED, try_number=index) for index in (3, 4)]
    (earlier := Earlier(ledger)).restore("\n".join([row(0), row(1), row(2, key="c"), *failures, ""]))
    earlier.withdraw([1, 99], ["c", "unknown"], lambda try_number: try_number == 3, 5)
    for each in (earlier, restored(range(5), *ledger.read(0, ledger.end).splitlines())):
        each.holds_failures_up_to = 9
        found = [state(each, index, key="c" if index == 2 else None) for index in range(5)]
        assert found == ["success", None, None, None, "failed"]


def test_an_outcome_is_presumed_to_be_kept_until_its_item_is_reached_or_found_changed():
    earlier = restored(range(5), *map(row, range(4)), row(4, value=rows.FAILED))
    assert (earlier.settle(earlier.entry_of(Item(0, {}, ()))), state(earlier, 1, 8)) == (0, None)
    places = earlier.with_presumed(Ledger(range(5)).places, range(3))
    assert [index for index in range(5) if places.has(index)] == [2]


def test_an_item_without_a_fingerprint_is_never_kept():
    assert state(restored(range(1), row(0, fingerprint.NONE)), 0, fingerprint.NONE) is None


def test_rows_that_fail_to_be_restored_leave_no_entry_pointing_at_other_rows():
    earlier = Earlier(ledger := Ledger(range(2)))
    with pytest.raises(ValueError, match="values to unpack"):
        earlier.restore(f"{rows.write(0, 7, '0', None)}\nnonsense\n")
    ledger.append([1], ["success"], [rows.write(1, 8, "1", None)])
    ledger.places = earlier.with_presumed(ledger.places, range(2))
    assert list(ledger.in_order()) == [(0, "0 7 0"), (1, "1 8 1")]


def test_rows_take_no_memory():
    ledger, value = Ledger(range(200)), json.dumps("x" * 100_000)
    tracemalloc.start()
    try:
        for index in range(200):
            ledger.append([index], ["success"], [rows.write(index, 1, value, None)])
        assert sum(1 for _ in ledger.in_order()) == 200
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()


def test_a_row_with_a_key_that_airflow_would_refuse_is_not_restored():
    earlier = Earlier(Ledger(range(2)))
    (error,) = earlier.restore("".join(rows.write(n, 7, "1", {"k" * (512 + n): "1"}) + "\n" for n in range(2)))
    assert [state(earlier, index) for index in range(2)] == ["success", None]
    assert "513 characters" in str(error)


def test_a_key_table_answers_as_a_dict_does_while_it_grows():
    draw, table, expected = random.Random(1), KeyTable(), {}
    for number in range(3000):
        key = str(draw.randrange(2000))
        assert table.get(key) == expected.get(key)
        assert table.setdefault(key, number) == expected.setdefault(key, number)
