import random

import pytest

from taskiter_runner.core.policy import Rate
from taskiter_runner.engine.admission import Admission
from taskiter_runner.engine.windows import Meter


class Queue:
    """Stands in for the loop. Time passes only while a start waits, and each timer is ``lateness()`` late."""

    def __init__(self, rate):
        self.admission = Admission(1, [Meter(0, "", rate)])
        self.now = 1000.0
        self.lateness = lambda: 0.001

    def start(self, delay=0, came_at=None, cost=1):
        came_at = came_at or self.now
        while (due := self.admission.opens_at(self.now, [cost])) > self.now:
            self.now = due + self.lateness()
        permit = self.admission.permit(self.now, [cost], came_at=came_at)
        assert self.admission.lets_start(self.now, permit)
        permit.used_at = self.now + delay
        return permit.used_at

    def starts(self, count):
        return [self.start() for _ in range(count)]


@pytest.mark.parametrize("rate", [Rate(1, 2), Rate(5, 1), Rate(200, 1), Rate(600, 60)])
@pytest.mark.parametrize("seed", range(3))
def test_no_window_holds_more_starts_than_allowed_however_late_timers_and_threads_are(rate, seed):
    chance, queue = random.Random(seed), Queue(rate)
    queue.lateness = lambda: chance.choice([0.001] * 50 + [0.3, 5])
    starts = sorted(queue.start(delay=chance.choice([0] * 9 + [chance.random()])) for _ in range(2000))
    assert min(last - first for first, last in zip(starts, starts[rate.starts :], strict=False)) >= rate.seconds


@pytest.mark.parametrize("rate", [Rate(5, 1), Rate(200, 1), Rate(5000, 1)])
def test_late_timers_cost_none_of_the_rate(rate):
    starts = Queue(rate).starts(10 * rate.starts + 1)
    assert 10 <= starts[-1] - starts[0] < 10.2


@pytest.mark.parametrize(("most", "used"), [(10, 0.97), (100, 0.9), (1000, 0.5)])
def test_no_window_holds_more_cost_than_allowed_and_little_of_it_goes_unused(most, used):
    chance, queue = random.Random(most), Queue(Rate(1000, 60))
    costs = [chance.choice([0, most, *[chance.uniform(0, most)] * 8]) for _ in range(1500)]
    starts = [(queue.start(cost=cost, delay=chance.random() / 10), cost) for cost in costs]
    assert max(sum(cost for at, cost in starts if 0 <= at - first < 60) for first, _ in starts) <= 1000
    assert sum(costs) > used * 1000 * (starts[-1][0] - starts[0][0]) / 60


def test_starts_that_a_stalled_loop_held_back_catch_up():
    queue, stalls = Queue(Rate(200, 1)), iter([0.2])
    queue.lateness, began = lambda: next(stalls, 0), queue.now
    starts = [queue.start(came_at=began) for _ in range(101)]
    assert 0.5 <= starts[-1] - began < 0.52


def test_there_is_no_burst_at_the_opening_or_after_a_pause():
    queue = Queue(Rate(600, 60))
    opening = queue.starts(11)
    queue.admission.pause(queue.now, 100)
    resumed = queue.starts(11)
    assert opening[-1] - opening[0] >= 1
    assert resumed[0] - opening[-1] >= 100
    assert resumed[-1] - resumed[0] >= 0.95


def test_a_pause_holds_a_start_that_is_already_waiting_for_the_rate():
    queue = Queue(Rate(5, 1))

    def pause_during_the_first_wait():
        queue.admission.pause(queue.now, 30)
        queue.lateness = lambda: 0
        return 0

    queue.lateness = pause_during_the_first_wait
    first, second = queue.starts(2)
    assert second - first >= 30


def test_a_pause_holds_starts_that_have_no_rate_and_a_shorter_one_does_not_end_it():
    admission = Admission(1)
    assert admission.lets_start(0, None)
    assert (admission.pause(0, 30), admission.pause(5, 1)) == (True, False)
    assert (admission.opens_at(5, ()), admission.lets_start(29, None), admission.lets_start(30, None)) == (
        30,
        False,
        True,
    )


def test_under_a_rate_nothing_starts_without_a_permit_and_an_unused_one_holds_the_next_window():
    admission = Admission(1, [Meter(0, "", Rate(1, 1))])
    assert not admission.lets_start(0, None)
    permit = admission.permit(0, [1], came_at=0)
    assert all(admission.opens_at(now, [1]) > now + 1 for now in (0, 6))
    permit.used_at = 7
    assert admission.opens_at(7, [1]) == pytest.approx(8.01)


def test_a_width_that_falls_is_reached_as_items_end_and_one_that_grows_at_once():
    admission = Admission(3)
    while admission.has_free_slot:
        admission.take_slot()
    assert (admission.taken, admission.may_keep_slot()) == (3, True)
    admission.set_width(1)
    while not admission.may_keep_slot():
        admission.free_slot()
    assert (admission.taken, admission.has_free_slot) == (1, False)
    admission.set_width(2)
    assert admission.has_free_slot


@pytest.mark.parametrize(
    ("closes_after", "expected"), [(None, [False] * 3), (0, [True] * 3), (2, [False, False, True])]
)
def test_it_closes_once_more_items_have_failed_than_may(closes_after, expected):
    admission = Admission(3, closes_after=closes_after)
    assert [admission.count_failure() or admission.is_closed for _ in expected] == expected
    assert admission.has_free_slot == admission.may_keep_slot() == (not expected[-1])


@pytest.mark.parametrize(("passed", "closes_at"), [(0, 500), (4490, 500), (9000, 1001)])
def test_over_a_source_it_closes_once_many_have_failed_and_more_than_the_tolerated_part(passed, closes_at):
    admission = Admission(3, tolerated="10%")
    for _ in range(passed):
        admission.count_passes(1)
    assert [admission.count_failure() or admission.is_closed for _ in range(closes_at)].index(True) == closes_at - 1
    for _ in range(100_000):
        admission.count_passes(1)
    admission.count_failure()
    assert admission.is_closed
