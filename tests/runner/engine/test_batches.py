"""How batches are cut and how their attempts end, with a scripted call and times that the test makes up."""

import contextvars
from types import SimpleNamespace

import pytest
from airflow.sdk.exceptions import AirflowSkipException
from taskiter_runner.engine.batch_attempt import BatchAttempt
from taskiter_runner.engine.batch_feed import LONGEST_WAIT, Gathering
from taskiter_runner.items.batch import Batch, Member
from taskiter_runner.items.batch_task import Answers

from taskiter_runner import ItemPolicy
from taskiter_runner.core.ambient.owners import Owner
from taskiter_runner.core.keys import Item
from taskiter_runner.core.stop import Stop
from taskiter_runner.engine.admission import Admission
from taskiter_runner.engine.attempt import BACKING_OFF, READY, Rules
from taskiter_runner.engine.retries import Retries
from taskiter_runner.engine.running import Running
from taskiter_runner.storage import rows

LABELS = SimpleNamespace(needs_context=False)


class Refused(Exception):
    status = 429


def member(index, name="x", literals=()):
    return Member(Item(index, {name: index}, literals), index, 100 + index, LABELS)


class Call(Owner):
    name, fingerprint, after_step, is_async, timeout, has_followup, is_equipped = (
        "work[0]",
        0,
        None,
        False,
        None,
        True,
        True,
    )

    buffers, is_unflushed = (), False

    def __init__(self, work, item):
        self.xcoms, self.execute = {}, lambda: work(item.arguments["x"])
        self.prepare = self.reserve = self.release = self.end = lambda *_, **__: None

    def row_for(self, result):
        return Answers([each if isinstance(each, Exception) else str(each) for each in result], {})


class Rig:
    def __init__(self, work, size=8, closes_after=None, **policy):
        self.calls, self.outcomes, self.now = [], [], 0
        policy, self.admission = ItemPolicy(batch_size=size, **policy), Admission(8, closes_after=closes_after)
        rules = Rules(
            task_for=lambda item: Call(lambda xs: self.calls.append(xs) or work(xs), item),
            record=self.outcomes.append,
            admission=self.admission,
            running=Running(),
            stop=Stop(),
            retries=Retries(policy, self.admission),
        )
        attempt = BatchAttempt(rules, Batch.of([*map(member, range(size))]), splits=policy.split_failed_batches)
        while True:
            contextvars.copy_context().run(attempt.prepare, self.now)
            if attempt.phase is READY and attempt.begin_step(self.now):
                attempt.call()
                attempt.end_step(self.now)
            if attempt.phase is not BACKING_OFF:
                break
            self.now, attempt = max(self.now, attempt.retry_at), attempt.following()
        self.by_index = {each.index: each for each in self.outcomes}
        assert len(self.by_index) == len(self.outcomes)

    def indexes(self, state):
        return sorted(each.index for each in self.outcomes if each.state == state)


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
    rig = Rig(lambda xs: [7, rows.SKIPPED, KeyError("k")], size=3)
    assert [(each.state, each.row, each.task.index) for each in rig.outcomes] == [
        ("success", rows.write(0, 100, "7", None), 0),
        ("skipped", rows.write(1, 101, rows.SKIPPED, None), 1),
        ("failed", None, 2),
    ]


def test_a_call_that_skips_skips_all():
    assert Rig(raising(AirflowSkipException()), size=3).indexes("skipped") == [0, 1, 2]


def test_a_call_that_raises_fails_all_after_its_retries():
    rig = Rig(raising(OSError(), 1), size=3, retries=2)
    assert (rig.calls, [(each.state, each.attempts) for each in rig.outcomes]) == ([[0, 1, 2]] * 3, [("failed", 3)] * 3)


@pytest.mark.parametrize("length", [0, 7, 9])
def test_a_wrong_length_fails_all_and_is_not_halved(length):
    rig = Rig(lambda xs: range(length), split_failed_batches=True)
    assert (len(rig.calls), len(rig.indexes("failed"))) == (1, 8)
    assert f"work[0] returned {length} values for 8 items" in str(rig.outcomes[0].error)


def test_only_the_items_whose_errors_are_retried_run_again():
    first = [0, OSError("again"), KeyError("final"), OSError("again")]
    rig = Rig(in_turn(lambda xs: first, lambda xs: [1, OSError("last")]), size=4, retries=1, retry_on=OSError)
    assert (rig.calls, rig.indexes("success")) == ([[0, 1, 2, 3], [1, 3]], [0, 1])
    assert [(each.index, each.error.args, each.attempts) for each in rig.outcomes if each.error] == [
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
    assert [(each.index, each.state) for each in halved.outcomes] == [(0, "failed")]
    waiting = Rig(lambda xs: [OSError(), KeyError()], size=2, retries=1, retry_on=OSError, closes_after=0)
    assert (len(waiting.calls), waiting.indexes("failed")) == (1, [0, 1])


@pytest.mark.parametrize(
    ("values", "followed"), [([rows.SKIPPED, 1, 2], 1), ([0, KeyError(), KeyError()], 1), ([rows.SKIPPED] * 3, 0)]
)
def test_the_callbacks_follow_one_outcome_of_a_call_which_comes_after_all_that_are_stored(values, followed):
    outcomes = Rig(lambda xs: values, size=3).outcomes
    ((position, outcome),) = [(at, each) for at, each in enumerate(outcomes) if each.task.has_followup]
    assert (outcome.index, outcome.task.index, outcome.task.fingerprint) == (followed, followed, 100 + followed)
    assert not any(each.row for each in outcomes[position + 1 :])


def gathered(size, *members):
    gathering = Gathering(size)
    gathering.members.extend(members)
    return gathering


def test_a_batch_ends_at_its_size_or_at_an_item_of_another_shape():
    gathering = gathered(2, member(0), member(1), member(2), member(3, "y"), member(4, "y", literals=("y",)))
    assert [each.arguments for each in iter(gathering.cut, None)] == [{"x": [0, 1]}, {"x": [2]}, {"y": [3]}, {"y": [4]}]


def test_a_short_batch_is_due_once_its_first_item_has_waited():
    gathering = gathered(10, member(0))
    assert (gathering.look(50), gathering.cut_if_overdue()) == (False, None)
    gathering.members.append(member(1))
    assert [gathering.look(50 + part * LONGEST_WAIT) for part in (0.9, 1)] == [False, True]
    assert gathering.cut_if_overdue().arguments == {"x": [0, 1]}
    gathering.members.append(member(2))
    assert (gathering.cut_if_overdue(), gathering.look(60)) == (None, False)
