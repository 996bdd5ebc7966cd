import json
import random
from contextlib import suppress
from pathlib import Path

import pytest
from airflow.sdk.log import mask_secret

from taskiter_runner.core import packing
from taskiter_runner.core.block import Block
from taskiter_runner.core.stop import Stopped
from taskiter_runner.storage import codec, reruns
from taskiter_runner.storage.checkpoints import stream
from taskiter_runner.storage.checkpoints.rerun import Rerun
from taskiter_runner.storage.checkpoints.resumption import Resumption
from taskiter_runner.storage.checkpoints.trust import Try
from taskiter_runner.storage.keys import CHECKPOINT_KEY as KEY
from taskiter_runner.storage.ledger import Ledger
from taskiter_runner.storage.results.format import VERSION, Account, Handle, to_stored
from taskiter_runner.storage.resuming.stored import StoredOutcomes


def noise(seed, length):
    return json.dumps(random.Random(seed).randbytes(length // 2).hex())


def edit(storage, key, **changes):
    storage.keys[key] = json.dumps({**json.loads(storage.keys[key]), **changes})


def edit_rows(storage, key, change):
    stored = json.loads(storage.keys[key])["stored"]
    if storage.holds_data_elsewhere:
        storage.objects[stored] = change(storage.objects[stored])
    else:
        edit(storage, key, stored=change(stored))


# -- What is trusted


def test_a_retry_keeps_what_was_saved_and_nothing_else(new_try, warnings):
    new_try().finish([5, 2, 9]).save().finish([7])
    assert new_try(expected=True).kept == {2, 5, 9}
    assert not warnings


def test_each_try_adds_to_what_the_earlier_ones_saved(new_try):
    for number in range(10):
        new_try().finish([number], str(number)).save()
    assert new_try().values == {number: str(number) for number in range(10)}


def test_a_clear_after_failure_resumes(new_try):
    new_try().finish(range(99)).save()
    assert len(new_try(this_round="second").kept) == 99


def test_once_all_have_finished_a_retry_runs_nothing_and_a_clear_everything(new_try, storage):
    new_try().finish(range(100)).save().checkpoint.end(is_finished=True)
    assert len(new_try().save().kept) == 100
    assert not new_try(this_round="second").kept
    assert not storage.checkpoint_keys and not storage.objects


def test_a_save_after_the_finish_does_not_undo_it(new_try):
    first = new_try().finish(range(50)).save().finish(range(50, 100))
    first.checkpoint.end(is_finished=True)
    first.save()
    assert not new_try(this_round="second").kept


@pytest.mark.parametrize("failing", [(), ("delete",), ("delete", "get")])
def test_a_crash_in_the_rerun_resumes_from_the_rerun_alone(new_try, storage, failing):
    new_try().save_in_chunks(80, 15, 5).checkpoint.end(is_finished=True)
    storage.fault = lambda method, key: "refused" if method in failing else None
    new_try(this_round="second").finish([0], '"again"').save()
    storage.heal()
    assert new_try(this_round="second").values == {0: '"again"'}


@pytest.mark.parametrize("fault", ["killed before", "refused"])
def test_a_removal_that_was_cut_off_is_finished_by_the_next_try(new_try, storage, fault):
    first = new_try().save_in_chunks(50, 30, 10, 10)
    first.checkpoint.end(is_finished=True)
    storage.fault = lambda method, key: fault if (method, key) == ("delete", first.key_of(2)) else None
    with suppress(storage.Killed):
        first.checkpoint.discard()
    assert storage.checkpoint_keys
    storage.heal()
    assert not new_try(this_round="second").kept
    assert not storage.checkpoint_keys and not storage.objects


def test_a_chunk_that_grows_late_adds_nothing_to_a_stream_that_the_next_try_has_closed(new_try, storage):
    first = new_try().finish([0]).save()
    before = dict(storage.keys), dict(storage.objects)
    first.finish([1]).save()
    late = storage.keys[first.key_of(0)]
    storage.keys = before[0]
    storage.objects |= before[1]
    new_try().finish([2]).save()
    storage.keys[first.key_of(0)] = late
    assert new_try().kept == {0, 2}


def test_a_header_that_lands_late_hides_no_later_try(new_try, storage):
    new_try().finish([0]).save().checkpoint.end(is_finished=False)
    late = storage.keys[KEY]
    new_try().finish([1]).save()
    storage.keys[KEY] = late
    third = new_try()
    assert third.kept == {0, 1}
    third.checkpoint.end(is_finished=True)
    assert [key for key in storage.keys if key not in storage.checkpoint_keys] == ["taskiter.ended.3"]


def test_a_row_is_masked_by_a_secret_that_became_known_before_it_was_stored(new_try, storage):
    secret = f"{storage.holds_data_elsewhere}-and-late"
    first = new_try().finish([0], labels=[f"a {secret}"]).finish([1])
    mask_secret(secret)
    first.save().finish([2]).save()
    stored = stream.StreamReader(storage, first.checkpoint._writer.stream, pytest.fail).segments(lambda: None)
    assert [segment.decode("records").labels for segment in stored] == [["a ***"], [], []]


def test_a_chunk_that_shows_a_secret_is_not_written_again(new_try, storage):
    secret = f"{storage.holds_data_elsewhere}-and-unknown"
    first = new_try().finish([0], labels=[secret]).save()
    chunk = storage.keys[first.key_of(0)]
    mask_secret(secret)
    first.finish([1]).save().finish([2]).save()
    assert storage.keys[first.key_of(0)] == chunk and first.key_of(2) not in storage.keys
    assert new_try().kept == {0, 1, 2}


def test_a_finish_that_cannot_be_noted_fails_the_task(new_try, storage):
    first = new_try().finish(range(100)).save()
    storage.fault = lambda method, key: "refused"
    with pytest.raises(ConnectionError):
        first.checkpoint.end(is_finished=True)


def test_a_finish_whose_replies_are_all_lost_leaves_a_checkpoint_that_the_retry_keeps_and_removes(new_try, storage):
    first = new_try().save_in_chunks(80, 15, 5)
    storage.fault = lambda method, key: "reply lost"
    with pytest.raises(ConnectionError):
        first.checkpoint.end(is_finished=True)
    storage.heal()
    retry = new_try()
    assert len(retry.kept) == 100
    retry.checkpoint.discard()
    assert not storage.checkpoint_keys and not storage.objects


def test_other_inputs_discard_the_checkpoint(new_try, storage):
    new_try().save_in_chunks(50, 10)
    assert not new_try(inputs="other").kept
    assert not storage.checkpoint_keys and not storage.objects


def test_a_stopped_try_discards_nothing(new_try, storage):
    def check_stop():
        raise Stopped

    new_try().finish([1]).save()
    stopped = Try(2, "first", True, "half read", "code")
    with pytest.raises(Stopped):
        Resumption(storage, Ledger(range(100)), StoredOutcomes(range(100)), stopped, check_stop).run()
    assert new_try().kept == {1}


def test_changed_code_keeps_the_results_and_warns_until_none_is_left(new_try, warnings):
    new_try().finish([1]).save()
    assert new_try(code="fixed").finish([2]).save().kept == {1}
    assert new_try(code="fixed").kept == {1, 2}
    assert ["revision" in warning for warning in warnings] == [True, True]


# -- What can't be read


def test_a_missing_checkpoint_is_a_warning_only_for_a_retry(new_try, warnings):
    new_try()
    assert not warnings
    new_try(expected=True)
    assert "No checkpoint" in warnings[0]


@pytest.mark.parametrize("header", ['"text"', "[]", '{"version": 1}', {"version": 5}, {"streams": "many"}, "{"])
def test_a_bad_header_runs_everything_and_is_replaced(new_try, storage, warnings, header):
    new_try().save_in_chunks(50, 10)
    if isinstance(header, dict):
        edit(storage, KEY, **header)
    else:
        storage.keys[KEY] = header
    assert not new_try().finish([70]).save().kept
    assert "every item runs" in warnings[0]
    assert new_try().kept == {70}


def swapped(text):
    return text[:-40] + text[-40:].swapcase()


DAMAGE = {
    "expired": lambda storage, key: storage.keys.pop(key),
    "not a chunk": lambda storage, key: storage.keys.update({key: "[1]"}),
    "changed": lambda storage, key: edit_rows(storage, key, lambda s: {"segments": swapped(s["segments"])}),
    "cut short": lambda storage, key: edit_rows(storage, key, lambda s: {"segments": s["segments"][:-8]}),
    "rows gone": lambda storage, key: edit_rows(storage, key, lambda s: None),
    "unreachable": lambda storage, key: setattr(storage, "fault", lambda *call: {("get", key): "refused"}.get(call)),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("chunk", "lost"), [(0, range(60)), (1, range(60, 80)), (2, range(80, 85))])
def test_a_bad_chunk_costs_only_its_own_items(new_try, storage, warnings, damage, chunk, lost):
    DAMAGE[damage](storage, new_try().save_in_chunks(60, 20, 5).key_of(chunk))
    second = new_try()
    assert second.kept == {*range(85)} - {*lost}
    assert len(warnings) == 1 and "run again" in warnings[0]
    storage.heal()
    second.finish(lost, '"again"').save()
    assert new_try().values == {index: '"again"' if index in lost else '"value"' for index in range(85)}


def test_a_result_whose_class_is_gone_runs_again(new_try, warnings):
    gone = json.dumps({"__classname__": "gone.Thing", "__version__": 1, "__data__": {}}, separators=(",", ":"))
    first = new_try().finish([0]).finish([1], gone)
    first.finish([2], "1", {"pushed": gone})
    first.save()
    assert new_try().values == {0: '"value"'}
    assert "gone.Thing" in warnings[0]


# -- Writes that fail


@pytest.mark.parametrize("fault", ["refused", "reply lost"])
def test_a_failed_write_is_made_up_for_by_the_next(new_try, storage, fault):
    first = new_try().save_in_chunks(20, 5)
    saved = first.ledger.file.end
    storage.fault = lambda method, key: fault
    for index in range(25, 60):
        with pytest.raises(ConnectionError):
            first.finish([index]).save()
    assert first.checkpoint.unsaved_bytes == first.ledger.file.end - saved
    assert len(storage.objects) <= 3
    storage.heal()
    assert not first.save().checkpoint.unsaved_bytes
    assert new_try().kept == {*range(60)}
    first.checkpoint.discard()
    assert not storage.checkpoint_keys and not storage.objects


@pytest.mark.parametrize("can_read", [True, False])
@pytest.mark.parametrize("fault", ["refused", "reply lost"])
def test_a_last_write_that_fails_while_a_chunk_grows_loses_nothing_older(new_try, storage, fault, can_read):
    first = new_try().finish(range(10)).save()
    storage.fault = lambda method, key: fault if method == "set" or not can_read else None
    with pytest.raises(ConnectionError):
        first.finish(range(10, 20)).save()
    first.checkpoint.settle_write()
    storage.heal()
    assert new_try().kept == {*range(20 if fault == "reply lost" else 10)}
    if can_read:
        assert len(storage.objects) == storage.holds_data_elsewhere


@pytest.mark.parametrize("inputs", ["inputs", "other"])
def test_the_next_try_purges_what_a_longer_chunk_replaced_just_before_the_end(new_try, storage, inputs):
    first = new_try().finish(range(25)).save()
    storage.fault = lambda method, key: "killed after"
    with pytest.raises(storage.Killed):
        first.finish(range(25, 60)).save()
    storage.heal()
    assert len(new_try(inputs=inputs).kept) == (60 if inputs == "inputs" else 0)
    assert len(storage.objects) == (storage.holds_data_elsewhere and inputs == "inputs")


def test_a_write_refused_for_its_size_is_made_in_smaller_pieces(new_try, storage, warnings):
    storage.refuses = lambda text: len(text) > 30_000
    first = new_try()
    for index in range(20):
        first.finish([index], noise(index, 40_000 * (index % 3))).save()
    assert new_try().values == first.values
    assert not warnings


def test_a_write_that_is_refused_at_any_size_blocks_no_later_one(new_try, storage, warnings):
    first = new_try().finish([0]).save()
    storage.refuses = lambda text: True
    first.finish([1]).save().finish([2]).save()
    storage.heal()
    first.finish([3]).save()
    assert not first.checkpoint.unsaved_bytes
    assert len(warnings) == 1
    assert new_try().kept == {0, 3}
    assert len(storage.objects) == 2 * storage.holds_data_elsewhere


@pytest.mark.parametrize("seed", range(40))
def test_whatever_fails_a_confirmed_row_is_kept_and_no_other_appears(new_try, storage, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(stream, "GROWS_TO", draw.choice([0, 400, 10**6]))
    monkeypatch.setattr(packing, "MOST_BYTES", draw.choice([700, 1200, 190_000]))
    monkeypatch.setattr(stream, "_OBJECT_BYTES", draw.choice([100, 10**6]))
    faults = [None] * 12 + ["refused", "reply lost"] * 2 + ["killed before", "killed after"] * (seed % 2)
    confirmed, written = set(), {}
    for number in range(12):
        storage.heal()
        current = new_try(items=300)
        assert confirmed <= current.kept
        assert current.values.items() <= written.items()
        storage.fault = lambda method, key: draw.choice(faults) if method == "set" else None
        left, ends = draw.sample(sorted({*range(300)} - current.kept), 300 - len(current.kept)), {}
        with suppress(storage.Killed):
            for _ in range(draw.randrange(12)):
                for index in [left.pop() for _ in range(min(len(left), draw.choice([1, 1, 2, 9])))]:
                    written[index] = json.dumps(f"{number} {draw.randbytes(draw.choice([0, 3, 50, 150])).hex()}")
                    ends[index] = current.finish([index], written[index]).ledger.file.end
                with suppress(ConnectionError):
                    current.save()
            current.checkpoint.settle_write()
        confirmed |= {
            index for index, end in ends.items() if end <= current.ledger.file.end - current.checkpoint.unsaved_bytes
        }
    assert confirmed
    storage.heal()
    new_try(items=300).checkpoint.discard()
    assert not storage.checkpoint_keys
    assert seed % 2 or not storage.objects  # Only a kill may leave one.


# -- Reruns


START = reruns.Start("cleared", try_number=2, max_tries=1, retries=0, clear_number=1)


def ask_for(storage, *indexes):
    """As for a task whose first try failed. Return what the next try reads."""
    account = Account(
        version=VERSION,
        state="failed",
        try_number=1,
        ti_id="id",
        start=0,
        stop=100,
        is_total_known=True,
        result=Handle(VERSION, "dag", "run", "work", 100),
        pushed={},
        inputs="inputs",
        code="code",
    )
    request = reruns.Request(
        version=1, indexes=[(index, 1) for index in indexes], account=account, copied=[], gets_receipt=True
    )
    storage.keys[key := reruns.request_key(f"{indexes[0]:x}")] = json.dumps(to_stored(request))
    storage.keys[reruns.receipt_key(key)] = json.dumps({"version": 1, "ti_id": START.ti_id, "was_scheduled": True})
    storage.keys[reruns.PENDING_KEY] = json.dumps({"version": 1, "keys": [key]})
    return Rerun(storage, START)


def test_a_request_for_a_rerun_that_cannot_be_read_fails_the_try_and_stays(new_try, storage):
    new_try().finish(range(10)).save()
    ask_for(storage, 3)
    storage.fault = lambda method, key: "refused" if method == "get" else None
    with pytest.raises(RuntimeError, match=r"rerun.*refused"):
        Rerun(storage, START)
    storage.heal()
    assert new_try(rerun=Rerun(storage, START)).kept == {*range(10)} - {3}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("is_healed", [False, True])
def test_losing_the_chunk_with_a_reruns_choice_brings_back_no_old_result(new_try, storage, warnings, damage, is_healed):
    new_try().save_in_chunks(60)
    DAMAGE[damage](storage, new_try(rerun=ask_for(storage, 3, 4)).finish([3], '"all new"').save().key_of(0))
    third = new_try()
    assert not third.kept and "every item runs" in warnings[0]
    assert not new_try().kept
    if is_healed:
        storage.heal()
    third.finish([7], '"third"').save()
    assert new_try().values == {7: '"third"'}


def test_a_choice_that_was_refused_as_too_large_brings_back_no_old_result(new_try, storage):
    new_try().save_in_chunks(60)
    storage.refuses = lambda text: '"stop"' in text
    assert new_try(rerun=ask_for(storage, 3)).kept == {*range(60)} - {3}
    storage.heal()
    assert not new_try().kept


def test_a_rerun_still_loses_only_the_items_of_a_chunk_without_its_choice(new_try, storage):
    first = new_try().save_in_chunks(60, 20)
    new_try(rerun=ask_for(storage, 3))
    new_try(rerun=ask_for(storage, 4))
    assert new_try().kept == {*range(80)} - {3, 4}
    DAMAGE["expired"](storage, first.key_of(1))
    assert new_try().kept == {*range(60)} - {3, 4}


def test_a_chunk_that_was_unreachable_when_a_rerun_began_brings_back_no_old_result(new_try, storage):
    DAMAGE["unreachable"](storage, new_try().save_in_chunks(60, 20).key_of(0))
    new_try(rerun=ask_for(storage, 3, 70))
    storage.heal()
    assert new_try().kept == {*range(60, 80)} - {70}


def test_a_chosen_result_whose_class_was_gone_when_the_rerun_began_does_not_come_back(new_try, storage, monkeypatch):
    gone = json.dumps({"__classname__": "gone.Thing", "__version__": 1, "__data__": {}}, separators=(",", ":"))
    new_try().finish([0]).finish([1, 2], gone).save()
    assert new_try(rerun=ask_for(storage, 1)).kept == {0}
    monkeypatch.setattr(codec, "decode", json.loads)
    assert new_try().kept == {0, 2}


def test_a_try_that_could_not_remove_a_request_for_a_rerun_stores_nothing_beside_it(new_try, storage, warnings):
    current, rerun = new_try(), ask_for(storage, 3)
    storage.fault = lambda method, key: "refused" if key == "taskiter.rerun" else None
    assert not rerun.remove(None)
    current.checkpoint.outdate_requests()
    with pytest.raises(ConnectionError):
        current.finish([0]).save()
    assert list(storage.keys) == ["taskiter.rerun"]
    storage.heal()
    current.save()
    assert "taskiter.rerun" not in storage.keys and new_try().kept == {0}


# -- Cost


@pytest.mark.parametrize("row_bytes", [10, 2000])
def test_resuming_after_5000_intervals_takes_few_reads(new_try, storage, row_bytes):
    first = new_try(items=5000)
    for index in range(5000):
        first.finish([index], json.dumps("x" * row_bytes)).save()
    assert storage.calls["set"] < 5100
    assert storage.bytes_written < 10 * first.ledger.file.end + 1000 * 5100
    storage.calls.clear()
    assert len(new_try(items=5000).kept) == 5000
    assert storage.calls.total() <= 10 + first.ledger.file.end // 60_000


def test_no_stored_value_passes_200_000_bytes_however_large_a_row_is(new_try, storage):
    first = new_try()
    for index, length in enumerate([60_000] * 30 + [3_000_000, 10, 400_000, 10]):
        first.finish([index], noise(index, length)).save()
    assert max(map(len, storage.keys.values())) < 200_000
    assert len(storage.keys) < 35
    assert new_try().finish([99]).save().kept == {*range(34)}
    assert new_try().values == {**first.values, 99: '"value"'}


@pytest.mark.parametrize("storage", [False], indirect=True)
@pytest.mark.parametrize("lost", [1, 2, 3])
def test_a_lost_piece_costs_only_its_own_rows(new_try, storage, warnings, lost):
    first = new_try().save_in_chunks(1).finish([1], noise(1, 900_000)).save().finish([2]).save()
    first.checkpoint.end(is_finished=False)
    del storage.keys[first.key_of(lost)]
    assert new_try().kept == {0, 2}
    assert len(warnings) == 1


# -- The stored format


def load_sample(storage, version):
    sample = json.loads((Path(__file__).parent / f"checkpoint-v{version}.json").read_text())
    storage.keys = {key: json.dumps(value) for key, value in sample["task_state_store"].items()}
    storage.objects = sample["xcom_backend"]


def test_a_half_done_checkpoint_of_format_version_1_is_carried_on(new_try, storage, warnings):
    load_sample(storage, 1)
    edit(storage, KEY, finished=None)
    second = new_try(this_round="after a clear", fingerprints=0xA0).finish([6], noise(6, 600_000)).save()
    assert len(second.values) == 7
    third = new_try(this_round="after a clear", fingerprints=0xA0)
    assert third.values == {index: second.values[index] for index in range(6)}
    assert list(third.resolve(Block([6], fingerprints=[7]))) == [6]
    assert json.loads(storage.keys[KEY])["version"] == 4
    assert not warnings


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_of_each_format_opens(new_try, storage, warnings, version):
    load_sample(storage, version)
    current = new_try(items=7, fingerprints=0xA0)
    assert not warnings
    assert current.states == dict(enumerate([*["success"] * 4, "skipped", "success"]))
    found = current.ledger.gather([current.ledger.index.row_of(index) for index in range(6)])
    decimal = '{"__classname__":"decimal.Decimal","__version__":1,"__data__":"1.5"}'
    assert found.values == ["1", '"caf\\u00e9"', decimal, "null", None, None]
    assert found.pushes[5] == {"key": "[1,2]"}
    assert json.loads(found.assets[5]) == [[{"name": "a", "uri": "a", "type": "Asset"}], []]
    assert not new_try(this_round="after a clear").stored
    assert not storage.checkpoint_keys and not (storage.objects and storage.holds_data_elsewhere)
