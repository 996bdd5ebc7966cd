"""The width, the refusals and the admission together, against a simulated service and with a made-up clock."""

import heapq
import itertools
import random
from collections import deque

import pytest
from airflow.sdk.exceptions import AirflowFailException

from taskiter_runner import ItemPolicy
from taskiter_runner.engine.admission import Admission
from taskiter_runner.engine.retries import LONGEST_REFUSED, History, Retries


class Refused(Exception):
    status = 429

    def __init__(self, retry_after=None):
        self.headers = {"Retry-After": retry_after}


class Simulation:
    """It takes, keeps and rejoins slots as the loop does. ``cap(now)`` is how many calls the service takes at once."""

    def __init__(self, cap, *, ceiling=256, latency=0.1, retry_after=None):
        self.admission = Admission(ceiling, adaptive=True)
        self.retries = Retries(ItemPolicy(adaptive=True))
        self.now = self.served = self.refused = self.failed = self.at_once = self.most_at_once = 0
        self._cap, self._latency, self._retry_after = cap, latency, retry_after
        self._events, self._order, self._rejoining, self._chance = [], itertools.count(), deque(), random.Random(1)

    def run(self, until):
        admission = self.admission
        while self.now < until:
            while self._rejoining and admission.may_rejoin:
                admission.rejoin()
                self._call(self._rejoining.popleft())
            while admission.has_free_slot:
                admission.take_slot()
                self._call(History())
            self.now, _, event, history = heapq.heappop(self._events)
            event(history)
        return self

    def _at(self, time, event, history):
        heapq.heappush(self._events, (time, next(self._order), event, history))

    def _call(self, history):
        if not self.admission.lets_start(self.now, None):
            self._at(self.admission.paused_until, self._call, history)
        elif self.at_once >= self._cap(self.now):
            self._at(self.now + self._latency / 10, self._refuse, history)
        else:
            self.at_once += 1
            self.most_at_once = max(self.most_at_once, self.at_once)
            self._at(self.now + self._latency * self._chance.uniform(0.8, 1.2), self._serve, history)

    def _serve(self, _):
        self.at_once, self.served = self.at_once - 1, self.served + 1
        self.admission.adaptive.count_success(self.now)
        self.admission.free_slot()

    def _refuse(self, history):
        self.refused += 1
        if retry := self.retries.follow(Refused(self._retry_after), history, self.now, self.admission):
            self.admission.sit_out()
            self._at(retry.at, self._rejoining.append, retry.history)
        else:
            self.failed += 1
            self.admission.free_slot()


@pytest.mark.parametrize(("first", "later"), [(20, 50), (50, 20), (3, 3), (200, 10), (10, 200)])
def test_it_uses_most_of_a_capacity_that_changes_and_is_seldom_refused(first, later):
    run = Simulation(lambda now: first if now < 20 else later).run(until=40)
    assert run.failed == 0
    assert run.served > 0.9 * (first + later) * 200
    assert run.refused < 0.04 * run.served


def test_it_starts_low_and_stays_under_its_ceiling():
    run = Simulation(lambda now: 1000, ceiling=64)
    assert run.admission.width == 4
    assert (run.run(until=1).most_at_once, run.run(until=5).most_at_once, run.refused) == (64, 64, 0)
    assert Simulation(lambda now: 1000, ceiling=1).run(until=5).most_at_once == 1


def test_it_tries_less_often_when_each_refusal_pauses_all():
    run = Simulation(lambda now: 20, retry_after="2").run(until=200)
    assert run.served > 0.85 * 20 * 2000


def test_an_outage_gets_few_calls_fails_no_item_and_is_recovered_from():
    run = Simulation(lambda now: 0 if 10 < now < 130 else 50).run(until=129)
    assert (run.admission.width, run.failed) == (1, 0)
    assert run.refused < 1000
    served = run.run(until=190).served
    assert run.run(until=200).served - served > 0.9 * 50 * 100


def test_a_service_that_stays_down_fails_the_items_that_follow_without_a_wait_for_each():
    run = Simulation(lambda now: 0)
    assert run.run(until=LONGEST_REFUSED - 50).failed == 0
    assert run.run(until=LONGEST_REFUSED + 100).failed > 1000


def test_an_item_that_is_always_refused_uses_its_retries_in_the_end_and_hardly_slows_the_others():
    admission, history, now, retries_used = Admission(64, adaptive=True), History(), 0, []
    retries = Retries(ItemPolicy(adaptive=True, retries=2))
    admission.set_width(50)
    while retry := retries.follow(Refused(), history, now, admission):
        admission.adaptive.count_success(now)
        retries_used.append((now >= LONGEST_REFUSED, retry.history.retries - history.retries))
        now, history = retry
    assert set(retries_used) == {(False, 0), (True, 1)}
    assert (history.retries, admission.width) == (2, 47)


def test_a_timeout_narrows_but_uses_a_retry_as_its_work_may_have_been_done():
    admission = Admission(64, adaptive=True)
    assert Retries(ItemPolicy(adaptive=True)).follow(TimeoutError(), History(), 0, admission) is None
    assert admission.width == 3


def test_a_refusal_is_a_failure_like_any_other_without_the_option_or_if_the_item_says_so():
    assert Retries(ItemPolicy()).follow(Refused(), History(), 0, Admission(8)) is None
    error = AirflowFailException()
    error.__cause__ = Refused()
    assert Retries(ItemPolicy(adaptive=True)).follow(error, History(), 0, Admission(8, adaptive=True)) is None


def test_a_width_that_is_not_in_use_does_not_grow():
    admission = Admission(64, adaptive=True)
    adaptive = admission.adaptive
    admission.take_slot()
    for _ in range(100):
        adaptive.count_success(0)
    assert admission.width == 4
