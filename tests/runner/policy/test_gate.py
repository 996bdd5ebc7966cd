import asyncio
import random
from types import SimpleNamespace

import pytest

from taskiter_runner.policy import Rate
from taskiter_runner.run import gate as gates
from taskiter_runner.run.gate import Gate


@pytest.fixture
def clock(monkeypatch):
    """Time passes only while the gate sleeps, and each timer is ``clock.lateness()`` late."""
    clock = SimpleNamespace(now=1000.0, lateness=lambda: 0.001)

    async def sleep(seconds):
        await asyncio.sleep(0)
        clock.now += seconds + clock.lateness()

    monkeypatch.setattr(gates, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(gates, "asyncio", SimpleNamespace(sleep=sleep, Lock=asyncio.Lock))
    return clock


def starts_of(gate, clock, count, delay=lambda: 0):
    async def enter_all():
        starts = []
        for _ in range(count):
            permit = await gate.enter(lambda: False)
            permit.used_at = clock.now + delay()
            starts.append(permit.used_at)
        return sorted(starts)

    return asyncio.run(enter_all())


@pytest.mark.parametrize("rate", [Rate(1, 2), Rate(5, 1), Rate(200, 1), Rate(600, 60)])
@pytest.mark.parametrize("seed", range(3))
def test_no_window_holds_more_starts_than_allowed_however_late_timers_and_threads_are(clock, rate, seed):
    chance = random.Random(seed)
    clock.lateness = lambda: chance.choice([0.001] * 50 + [0.3, 5])
    starts = starts_of(Gate(rate), clock, 2000, delay=lambda: chance.choice([0] * 9 + [chance.random()]))
    assert min(last - first for first, last in zip(starts, starts[rate.starts :], strict=False)) >= rate.seconds


@pytest.mark.parametrize("rate", [Rate(5, 1), Rate(200, 1), Rate(5000, 1)])
def test_late_timers_cost_none_of_the_rate(clock, rate):
    starts = starts_of(Gate(rate), clock, 10 * rate.starts + 1)
    assert 10 <= starts[-1] - starts[0] < 10.2


def test_starts_that_a_stalled_loop_held_back_are_made_good(clock):
    gate, began, stalls = Gate(Rate(200, 1)), clock.now, iter([0.2])
    clock.lateness = lambda: next(stalls, 0)

    async def enter_together():
        await asyncio.gather(*(gate.enter(lambda: False) for _ in range(101)))

    asyncio.run(enter_together())
    assert 0.5 <= clock.now - began < 0.52


def test_there_is_no_burst_at_the_opening_or_after_a_pause(clock):
    gate = Gate(Rate(600, 60))
    opening = starts_of(gate, clock, 11)
    gate.pause(100)
    resumed = starts_of(gate, clock, 11)
    assert opening[-1] - opening[0] >= 1
    assert resumed[0] - opening[-1] >= 100
    assert resumed[-1] - resumed[0] >= 0.95


def test_a_pause_holds_a_start_that_is_already_waiting_for_the_rate(clock):
    gate = Gate(Rate(5, 1))

    def pause_during_the_first_wait():
        gate.pause(30)
        clock.lateness = lambda: 0
        return 0

    clock.lateness = pause_during_the_first_wait
    first, second = starts_of(gate, clock, 2)
    assert second - first >= 30


def test_a_pause_closes_a_gate_that_has_no_rate_and_a_shorter_one_does_not_end_it(clock):
    gate, began = Gate(None), clock.now
    assert gate.is_open()
    assert (gate.pause(30), gate.pause(1), gate.is_open()) == (True, False, False)
    assert starts_of(gate, clock, 3) == [pytest.approx(began + 30, abs=0.01)] * 3
    assert gate.is_open()


def test_a_start_that_is_called_off_stops_waiting(clock):
    gate, began = Gate(None), clock.now
    gate.pause(300)
    assert asyncio.run(gate.enter(lambda: clock.now > began + 5)) is None
    assert clock.now < began + 6
