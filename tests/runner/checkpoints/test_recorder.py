import subprocess
import threading
import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from taskiter_runner.task.bookkeeper import Bookkeeper

from taskiter_runner import ItemPolicy
from taskiter_runner.core.keys import Item
from taskiter_runner.core.outcome import Outcome
from taskiter_runner.core.stop import Stop
from taskiter_runner.storage import rows
from taskiter_runner.task import recorder as recorders
from taskiter_runner.task.recorder import Recorder


def success(index, value):
    return Outcome(
        SimpleNamespace(item=Item(index, {}, ()), has_followup=False),
        index,
        "success",
        rows.write(index, index + 1, value, None),
    )


def until(check):
    while not check():
        time.sleep(0.005)


@pytest.fixture
def start(new_try, monkeypatch):
    """Start a recorder over the fake storage, as ``start(seconds between checkpoints)``."""
    monkeypatch.setattr(recorders, "Followups", lambda *_: MagicMock(backlog=0))
    started = []

    def start(seconds, check_trust=lambda: None, *, asks_about_signals=False):
        monkeypatch.setenv("AIRFLOW__TASKITER__CHECKPOINT_SECONDS", str(seconds))
        current, stop = new_try(), Stop()
        if not asks_about_signals:
            stop.was_signalled = lambda: False  # With a stack running, this process has children.
        job = SimpleNamespace(stop=stop, policy=ItemPolicy(), ti=SimpleNamespace(try_number=1))
        bookkeeper = Bookkeeper(
            SimpleNamespace(parent=job, labels=SimpleNamespace(are_own=False)), current.ledger, current.earlier
        )
        recorder = Recorder(job, bookkeeper, current.checkpoint, MagicMock(), MagicMock(), check_trust)
        recorder.finish = lambda index, value="1": recorder.add(success(index, value))
        started.append((recorder, stop))
        return recorder, stop

    yield start
    for recorder, stop in started:
        stop.set(RuntimeError("the test is over"))
        recorder.close()


def test_a_failed_checkpoint_is_tried_again_with_one_warning(start, storage, new_try, warnings):
    recorder, stop = start(0)
    storage.fault = lambda method, key: "refused"
    recorder.finish(1)
    until(lambda: storage.calls["set"] >= 3)
    storage.heal()
    until(lambda: recorder.checkpoint.stored_up_to)
    assert new_try().kept == {1}
    assert len(warnings) == 1 and not stop.cause


def test_outcomes_are_recorded_while_a_checkpoint_hangs(start, storage):
    recorder, _ = start(0)
    answer = threading.Event()
    storage.fault = lambda method, key: answer.wait() and None
    recorder.finish(1)
    until(lambda: storage.calls["set"])
    recorder.finish(2)
    until(lambda: len(list(recorder.ledger.in_order())) == 2)
    assert not recorder.checkpoint.stored_up_to
    answer.set()


def test_a_slot_full_of_rows_does_not_wait_for_the_interval(start, new_try):
    recorder, _ = start(3600)
    recorder.finish(4, "1" * recorders.SLOT_BYTES)
    until(lambda: recorder.checkpoint.stored_up_to)
    assert new_try().kept == {4}


def test_outcomes_that_were_once_in_doubt_are_never_stored(start, storage):
    recorder, _ = start(3600, MagicMock(side_effect=[None, ValueError("changed"), None]))
    for index in (1, 2):
        end = recorder.ledger.end
        recorder.finish(index)
        until(lambda end=end: recorder.ledger.end > end)
        assert index == 2 or recorder.save()
    for _ in range(2):
        with pytest.raises(ValueError, match="changed"):
            recorder.save()
    assert not storage.keys and not storage.objects


@pytest.mark.parametrize("is_signalled", [True, False])
def test_an_item_whose_child_may_have_died_of_the_same_signal_is_not_kept(start, new_try, is_signalled):
    recorder, stop = start(3600, asks_about_signals=True)
    subprocess.run(["true"], check=True)
    recorder.finish(1)
    if is_signalled:  # Only now does the main thread get to the handler.
        stop.set(RuntimeError(), is_kill=True)
    while not is_signalled and not recorder.ledger.end:
        stop.turns += 1
        time.sleep(0.005)
    recorder.close()
    recorder.save()
    assert new_try().kept == (set() if is_signalled else {1})


@pytest.mark.parametrize("is_reaped", [True, False])
def test_after_a_group_signal_no_later_batch_is_kept_either(start, new_try, is_reaped):
    recorder, stop = start(3600, asks_about_signals=True)
    with subprocess.Popen(["true"]) as child:
        if is_reaped:
            child.wait()
        stop.set(RuntimeError(), is_kill=True)
        for index in (1, 2):
            recorder.finish(index)
            until(lambda: not recorder._outcomes)
        recorder.close()
    recorder.save()
    assert new_try().kept == set()
