"""Which items keep their stored outcome, as plain logic."""

import random

import pytest

from taskiter_runner.core import fingerprint
from taskiter_runner.core.block import Block
from taskiter_runner.core.key_table import KeyTable
from taskiter_runner.core.outcome_block import FAILED, HAS_PUSHES, SKIPPED, STATES, SUCCESS, OutcomeBlock
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.resuming import loading
from taskiter_runner.storage.resuming.resolve import Resolver
from taskiter_runner.storage.resuming.stored import StoredOutcomes
from taskiter_runner.storage.segments import Segment, take_framed


def row(index, state=SUCCESS, fingerprint=7, **fields):
    return OutcomeBlock([index], [state], [fingerprint], **{name: [value] for name, value in fields.items()})


def stored_of(size, *rows):
    stored = StoredOutcomes(range(size))
    stored.add(OutcomeBlock.joined(rows))
    return stored


def items(stored, indexes, fingerprint=7, **columns):
    block = Block(list(indexes), fingerprints=[fingerprint] * len(indexes), **columns)
    block.of_arguments, block.stored_rows = block.of_arguments or block.fingerprints, stored.rows_for(block)
    return block


def state(stored, index, fingerprint=7, key=None):
    kept = Resolver(stored, is_batched=False).resolve(items(stored, [index], fingerprint, keys=[key])).kept
    return STATES[stored.states[kept.stored_rows[0]]] if kept else None


def test_a_row_counts_only_for_its_own_index_and_item():
    stored = stored_of(3, row(0), row(1, SKIPPED, 8))
    assert [state(stored, 0), state(stored, 1, 8)] == ["success", "skipped"]
    assert [state(stored, 0, 8), state(stored, 2)] == [None, None]


def test_a_row_with_a_key_counts_wherever_that_key_stands_and_for_no_other():
    stored = stored_of(2, row(0, keys="a"), row(50, keys="b"))
    assert [state(stored, 1, key="a"), state(stored, 0, key="b")] == ["success", "success"]
    assert [state(stored, 0, key="c"), state(stored, 0), state(stored, 0, 8, key="a")] == [None, None, None]


def test_a_row_from_before_the_task_had_keys_counts_in_its_place():
    assert state(stored_of(1, row(0)), 0, key="a") == "success"


def test_an_item_without_a_fingerprint_is_never_kept():
    assert state(stored_of(1, row(0, fingerprint=fingerprint.NONE)), 0, fingerprint.NONE) is None


@pytest.mark.parametrize("key", [None, "a"])
def test_a_later_failure_overrides_a_success_and_stands_only_if_it_is_held(key):
    stored = stored_of(1, row(0, keys=key, tries=1), row(0, FAILED, keys=key, tries=2))
    states = []
    for stored.holds_failures_up_to in (0, 1, 2):
        states.append(state(stored, 0, key=key))
    assert states == [None, None, "failed"]


def test_what_is_withdrawn_stays_so_in_a_try_that_resumes():
    ledger, stored, resumed = Ledger(range(5)), StoredOutcomes(range(5)), StoredOutcomes(range(5))
    rows = [row(0), row(1), row(2, keys="c"), *(row(index, FAILED, tries=index) for index in (3, 4))]
    loading.restore(Segment.of(OutcomeBlock.joined(rows)), ledger, stored)
    loading.withdraw(stored.chosen([1, 99], ["c", "unknown"], lambda number: number == 3), 5, ledger, stored)
    for segment in take_framed(bytearray(ledger.file.read(0, ledger.file.end))):
        resumed.add(segment.decode("records"))
    for each in (stored, resumed):
        each.holds_failures_up_to = 9
        found = [state(each, index, key="c" if index == 2 else None) for index in range(5)]
        assert found == ["success", None, None, None, "failed"]


def test_an_outcome_is_presumed_to_be_kept_until_its_item_is_reached():
    stored = stored_of(5, *map(row, range(4)), row(4, FAILED))
    assert (stored.settle([0, None, 4]), stored.settle([0]), list(stored.presumed())) == ([0], [], [1, 2, 3])


def test_a_row_with_a_key_that_airflow_would_refuse_is_not_restored():
    rows, stored = [row(n, pushes={"k" * (512 + n): "1"}) for n in range(2)], StoredOutcomes(range(2))
    (error,) = loading.restore(Segment.of(OutcomeBlock.joined(rows)), Ledger(range(2)), stored)
    assert [state(stored, index) for index in range(2)] == ["success", None]
    assert "513 characters" in str(error)


@pytest.mark.parametrize(
    ("second", "is_batched", "kept"), [([2], True, [0, 1, 2]), ([], True, []), ([3], True, []), ([2], False, [])]
)
def test_the_items_of_a_call_that_pushed_are_kept_together_or_not_at_all(second, is_batched, kept):
    stored = stored_of(4, *(row(index, calls=(0, 3), flags=HAS_PUSHES * (index == 0)) for index in range(3)))
    resolver = Resolver(stored, is_batched=is_batched)
    found = [resolver.resolve(items(stored, [0, 1])), resolver.resolve(items(stored, second)), resolver.rest()]
    assert [index for each in found for index in each.kept.indexes] == kept
    assert sorted(index for each in found for index in each.to_run.indexes) == sorted({0, 1, *second} - {*kept})


@pytest.mark.parametrize(
    ("columns", "is_in_doubt"),
    [
        ({"errors": [OSError()]}, True),
        ({"errors": [KeyError()]}, False),
        ({"render_errors": [KeyError()], "of_arguments": [7]}, True),
        ({"render_errors": [KeyError()], "of_arguments": [8]}, False),
    ],
)
@pytest.mark.parametrize("before", [SUCCESS, FAILED])
def test_an_error_that_is_not_the_items_own_replaces_no_success(columns, is_in_doubt, before):
    stored = stored_of(1, row(0, before))
    found = Resolver(stored, is_batched=False, lookup_errors=(OSError,)).resolve(items(stored, [0], 0, **columns))
    assert list(map(len, found)) == ([0, 0, 1] if is_in_doubt and before == SUCCESS else [0, 1, 0])


def test_a_key_table_answers_as_a_dict_does_while_it_grows():
    draw, table, expected = random.Random(1), KeyTable(), {}
    for number in range(3000):
        key = str(draw.randrange(2000))
        assert table.get(key) == expected.get(key)
        assert table.swap(key, number, -1) == expected.get(key, -1)
        expected[key] = number
    assert table.add_all([f"new {n}" for n in range(5000)] + [key], range(5001)) == 5000
    assert table.get("new 4999") == 4999


def test_a_call_with_a_chosen_item_runs_again_in_its_order():
    rows = [row(index, calls=(0, 3), tries=1, flags=HAS_PUSHES * (index == 0)) for index in range(3)]
    stored = stored_of(3, *rows)
    stored.add(stored.withdrawal([1], rows[1], 2))
    assert Resolver(stored, is_batched=True).resolve(items(stored, range(3))).to_run.indexes == [0, 1, 2]
