"""How the attempts at a batch end, with a scripted call and times that the test makes up."""

import contextvars
from types import SimpleNamespace

import pytest
from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import ItemPolicy
from taskiter_runner.core.ambient.owners import Owner
from taskiter_runner.core.block import Block
from taskiter_runner.core.outcome_block import OWES_CALLBACK, STATES
from taskiter_runner.core.stop import Stop
from taskiter_runner.engine.admission import Admission
from taskiter_runner.engine.attempt import BACKING_OFF, READY, Attempt, Rules
from taskiter_runner.engine.retries import Retries
from taskiter_runner.engine.running import Running
from taskiter_runner.items import batch_results
from taskiter_runner.items.task import IndexedTask
from taskiter_runner.task.rows import RowMaker

SKIP = AirflowSkipException()


class Refused(Exception):
    status = 429


class Call(Owner):
    name, after_step, is_async, timeout, is_equipped = "work[0]", None, False, None, True
    buffers, is_unflushed, is_remote, _xcoms = (), False, False, None
    outcome_of_skip = IndexedTask.outcome_of_skip
    builder = SimpleNamespace(step=None)

    def __init__(self, work, given, pushed):
        self.slice, self.execute, self.pushed = given, lambda: work(given.arguments["x"]), pushed
        self.prepare = self.log_items = self.reserve = self.end = lambda *_, **__: True

    def outcome_of(self, result):
        outcome = batch_results.outcome_of(
            self, result, None, SimpleNamespace(do_xcom_push=True, multiple_outputs=False)
        )
        outcome.pushed = self.pushed
        return outcome


class Rig:
    def __init__(self, work, size=8, closes_after=None, pushed=None, **policy):
        self.calls, outcomes, self.now = [], [], 0
        policy, self.admission = (
            ItemPolicy(batch_size=size, **policy),
            Admission(8, adaptive=policy.get("adaptive", False), closes_after=closes_after),
        )
        rules = Rules(
            task_for=lambda given: Call(lambda xs: self.calls.append(xs) or work(xs), given, pushed),
            record=outcomes.append,
            admission=self.admission,
            running=Running(),
            stop=Stop(),
            retries=Retries(policy),
            splits=policy.split_failed_batches,
        )
        block = Block(
            [*range(size)], [{"x": x} for x in range(size)], [()] * size, fingerprints=[*range(100, 100 + size)]
        )
        attempt = Attempt(rules, block.as_batch())
        while True:
            contextvars.copy_context().run(attempt.prepare, self.now)
            if attempt.phase is READY and attempt.begin_step(self.now):
                attempt.call()
                attempt.end_step(self.now)
            if attempt.phase is not BACKING_OFF:
                break
            self.now, attempt = max(self.now, attempt.retry_at), attempt.following()
        inputs, labels = SimpleNamespace(source=None), SimpleNamespace(needs_context=False, are_own=False)
        parent = SimpleNamespace(
            ti=SimpleNamespace(try_number=1), policy=policy, recipe=SimpleNamespace(inputs=inputs, group=None)
        )
        self.rows, self.failures, self.followups = RowMaker(SimpleNamespace(labels=labels, parent=parent)).rows_of(
            outcomes
        )
        assert len(set(self.rows.indexes)) == len(self.rows)
        assert self.rows.fingerprints == [100 + index for index in self.rows.indexes]

    def indexes(self, state):
        return sorted(
            index for index, code in zip(self.rows.indexes, self.rows.states, strict=True) if STATES[code] == state
        )


def raising(error, *bad):
    def work(xs):
        if not bad or set(xs) & set(bad):
            raise error
        return xs

    return work


def in_turn(*works):
    works = iter(works)
    return lambda xs: next(works)(xs)


def test_each_item_gets_its_own_row_or_error():
    rig = Rig(lambda xs: [7, SKIP, KeyError("k")], size=3)
    assert [rig.indexes(state) for state in STATES.values()] == [[0], [1], [2]]
    assert (rig.rows.values, str(rig.rows.faults[2])) == (["7", None, None], "KeyError: 'k'")


def test_a_call_that_skips_skips_all():
    assert Rig(raising(AirflowSkipException()), size=3).indexes("skipped") == [0, 1, 2]


def test_a_call_that_raises_fails_all_after_its_retries():
    rig = Rig(raising(OSError(), 1), size=3, retries=2)
    assert (rig.calls, [each.attempts for each in rig.failures]) == ([[0, 1, 2]] * 3, [3] * 3)


@pytest.mark.parametrize("length", [0, 7, 9])
def test_a_wrong_length_fails_all_and_is_not_halved(length):
    rig = Rig(lambda xs: range(length), split_failed_batches=True)
    assert (len(rig.calls), len(rig.indexes("failed"))) == (1, 8)
    assert f"work[0] returned {length} values for 8 items" in str(rig.failures[0].error)


def test_only_the_items_whose_errors_are_retried_run_again():
    first = [0, OSError("again"), KeyError("final"), OSError("again")]
    rig = Rig(in_turn(lambda xs: first, lambda xs: [1, OSError("last")]), size=4, retries=1, retry_on=OSError)
    assert (rig.calls, rig.indexes("success")) == ([[0, 1, 2, 3], [1, 3]], [0, 1])
    assert [(each.index, each.error.args, each.attempts) for each in rig.failures] == [
        (2, ("final",), 1),
        (3, ("last",), 2),
    ]


def test_halving_finds_the_bad_items_in_order_and_repeats_no_good_half():
    rig = Rig(raising(ValueError(), 2, 3), split_failed_batches=True, retries=1)
    assert rig.calls == [[*range(8)], [*range(8)], [0, 1, 2, 3], [0, 1], [2, 3], [2], [3], [4, 5, 6, 7]]
    assert (rig.indexes("failed"), rig.indexes("success")) == ([2, 3], [0, 1, 4, 5, 6, 7])


def test_a_half_has_the_retries_that_are_left():
    work = in_turn(raising(ValueError()), raising(OSError()), list, list)
    assert Rig(work, size=2, split_failed_batches=True, retries=1, retry_on=OSError).indexes("success") == [0, 1]


def test_a_refused_call_is_not_halved():
    assert len(Rig(raising(Refused()), split_failed_batches=True).calls) == 1


def test_refused_items_run_again_without_a_retry_and_narrow_once_for_the_call():
    rig = Rig(in_turn(lambda xs: [0, Refused(), Refused()], list), size=3, adaptive=True)
    assert (rig.calls[1], rig.indexes("success"), rig.admission.width) == ([1, 2], [0, 1, 2], 3)


def test_failing_fast_leaves_untried_halves_unfinished_and_lets_a_waiting_failure_stand():
    halved = Rig(raising(ValueError(), 0), split_failed_batches=True, closes_after=0)
    assert halved.rows.indexes == halved.indexes("failed") == [0]
    waiting = Rig(lambda xs: [OSError(), KeyError()], size=2, retries=1, retry_on=OSError, closes_after=0)
    assert (len(waiting.calls), waiting.indexes("failed")) == (1, [0, 1])


@pytest.mark.parametrize(
    ("values", "index", "state"),
    [([SKIP, 1, 2], 1, "success"), ([0, KeyError(), KeyError()], 1, "failed"), ([SKIP] * 3, 0, "skipped")],
)
def test_the_callbacks_follow_one_item_of_a_call_whose_row_owes_them(values, index, state):
    rig = Rig(lambda xs: values, size=3)
    assert [(each.index, each.state) for each in rig.followups] == [(index, state)]
    owing = [at for at, flags in enumerate(rig.rows.flags) if flags == OWES_CALLBACK]
    assert (owing, rig.rows.calls) == (([], []) if state == "failed" else ([index], [(index, 3)] * 3))


def test_a_success_callback_does_not_see_an_item_that_is_retried():
    rig = Rig(in_turn(lambda xs: [0, OSError(), 2], lambda xs: [1]), size=3, retries=1)
    assert [(each.task.slice.arguments["x"], each.state) for each in rig.followups] == [
        ([0, 2], "success"),
        ([1], "success"),
    ]


def test_a_call_that_has_pushed_is_retried_whole_and_its_pushes_are_stored_once():
    rig = Rig(in_turn(lambda xs: [0, OSError(), 2], lambda xs: [SKIP, 1, 2]), size=3, retries=1, pushed={"n": "3"})
    assert (rig.calls, rig.rows.pushes) == ([[0, 1, 2]] * 2, [None, {"n": "3"}, None])
