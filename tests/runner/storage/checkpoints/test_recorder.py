import json
import random
import subprocess
import threading
import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from taskiter_runner import ItemPolicy
from taskiter_runner.core.block import Block
from taskiter_runner.core.outcome import Outcome
from taskiter_runner.core.stop import Stop
from taskiter_runner.task import recorder as recorders
from taskiter_runner.task import saver as savers


def success(index, value):
    block = Block([index], [{}], [()], of_arguments=[index + 1], fingerprints=[index + 1])
    return Outcome(None, block.single(0), [value])


def noise(length):
    return json.dumps(random.Random(length).randbytes(length).hex())


def until(check):
    while not check():
        time.sleep(0.005)


@pytest.fixture
def start(new_try, monkeypatch):
    """Start a recorder over the fake storage, as ``start(seconds between checkpoints)``."""
    monkeypatch.setattr(recorders, "Followups", lambda *_: MagicMock(backlog=0, waiting=[], take_waiting=list))
    started = []

    def start(seconds, check_trust=lambda: None, *, asks_about_signals=False):
        monkeypatch.setenv("AIRFLOW__TASKITER__CHECKPOINT_SECONDS", str(seconds))
        current, stop = new_try(), Stop()
        if not asks_about_signals:
            stop.was_signalled = lambda: False  # With a stack running, this process has children.
        job = MagicMock(stop=stop, policy=ItemPolicy(), ti=SimpleNamespace(try_number=1))
        job.recipe = SimpleNamespace(of_steps=[job], group=None, inputs=SimpleNamespace(source=None))
        builder = SimpleNamespace(parent=job, labels=SimpleNamespace(are_own=False, needs_context=False))
        recorder = recorders.Recorder(builder, current.ledger, current.stored, MagicMock(), MagicMock())
        recorder.save = savers.Saver(recorder, current.checkpoint, stop, check_trust).save
        recorder.finish = lambda index, value="1": recorder.add(success(index, value))
        recorder.is_saved = lambda: current.ledger.rows and not current.checkpoint.unsaved_bytes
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
    until(recorder.is_saved)
    assert new_try().kept == {1}
    assert len(warnings) == 1 and not stop.cause


def test_outcomes_are_recorded_while_a_checkpoint_hangs(start, storage):
    recorder, _ = start(0)
    answer = threading.Event()
    storage.fault = lambda method, key: answer.wait() and None
    recorder.finish(1)
    until(lambda: storage.calls["set"])
    recorder.finish(2)
    until(lambda: recorder.totals.add.call_count == 2)
    assert not recorder.is_saved()
    answer.set()


def test_items_wait_for_a_slow_server_but_never_in_the_recorder(start, storage, monkeypatch):
    monkeypatch.setattr(savers, "_MOST_BYTES_BEHIND", 1_000_000)
    (recorder, _), answer, released = start(3600), threading.Event(), threading.Event()
    storage.fault = lambda method, key: answer.wait() and None
    with recorder._writing:
        for index in range(10):
            recorder.finish(index, noise(500_000))
        assert recorder.pressure.is_on
    recorder.pressure.on_release = released.set
    until(lambda: recorder.totals.add.called and storage.calls["set"])
    assert recorder.pressure.is_on
    answer.set()
    assert released.wait(60)


def test_a_full_segment_does_not_wait_for_the_interval(start, new_try):
    recorder, _ = start(3600)
    recorder.finish(4, noise(1_000_000))
    until(recorder.is_saved)
    assert new_try().kept == {4}


def test_outcomes_that_were_once_in_doubt_are_never_stored(start, storage):
    recorder, _ = start(3600, MagicMock(side_effect=[None, ValueError("changed"), None]))
    for index in (1, 2):
        recorder.finish(index)
        until(lambda: recorder.has_uncut_rows)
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
    while not is_signalled and not recorder.has_uncut_rows:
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
