"""Several limits, values of per, pauses and the brake together, on real attempts and with a made-up clock."""

import contextvars
import heapq
import itertools
import math
import random
import tracemalloc
from collections import Counter, defaultdict, deque

import pytest

from taskiter_runner import ItemPolicy, Limit
from taskiter_runner.core import look_ahead
from taskiter_runner.core.ambient.owners import Owner
from taskiter_runner.core.block import Block, Charge, Slice
from taskiter_runner.core.outcome import Outcome
from taskiter_runner.core.policy import Rate, parse_rate
from taskiter_runner.core.stop import Stop
from taskiter_runner.core.wait import Wait
from taskiter_runner.engine import overtaking, values
from taskiter_runner.engine.admission import Admission
from taskiter_runner.engine.attempt import BACKING_OFF, ENDED, NEW, Attempt, Rules
from taskiter_runner.engine.charges import Charges
from taskiter_runner.engine.gathering import Gatherer
from taskiter_runner.engine.retries import Retries
from taskiter_runner.engine.running import Running
from taskiter_runner.engine.waitlist import Waitlist
from taskiter_runner.engine.windows import Meter


class Refused(Exception):
    status = 429

    def __init__(self, retry_after=None):
        self.headers = {"Retry-After": retry_after}


class Call(Owner):
    name, has_on_kill, after_step, buffers, timeout = "work", False, None, (), None
    is_unflushed = is_remote = is_async = False

    def __init__(self, given, serve):
        self.slice, self.index, self.execute = given, given.index, lambda: serve(given.arguments)
        self.prepare = self.release = self.end = self.log_items = lambda *_, **__: None

    def outcome_of(self, _):
        return Outcome(self, self.slice, [None] * len(self.slice.positions))


class Simulation:
    """It fills slots, waits for permits and backs off as the loop does. ``serve`` may raise."""

    def __init__(self, monkeypatch, items, *, width=16, serve=None, latency=0.01, late=lambda: 0.001, **policy):
        policy, self.now, self.late = ItemPolicy(**policy), 0.0, late
        self.starts, self.outcomes, self.running, self.most_running = [], [], Counter(), Counter()
        self.meters = [
            Meter(n, each.rate, parse_rate(each.rate), each.per and policy.pers.index(each.per), len(policy.limits) < 2)
            for n, each in enumerate(policy.limits)
        ]
        self.admission = Admission(width, self.meters, adaptive=policy.adaptive, stop_after=policy.stop_after)
        charges, self._serve, self._latency = Charges(policy, {}, dict), serve or (lambda *_: None), latency
        self.rules = Rules(
            lambda given: Call(given, lambda arguments: self._serve(arguments, self)),
            *(self.outcomes.append, self.admission, Running(), Stop(), Retries(policy)),
            charges=charges,
        )
        gatherer = Gatherer(policy.batch_size, 1, policy.batch_cost, charges)
        block = Block([*range(len(items))], items, [()] * len(items))
        self.unread = deque(gatherer.add(block, 0) + gatherer.short_batches(0, can_more_come=False))
        self._take = lambda: self.unread.popleft() if self.unread else None
        self._overtaking = None
        if self.admission.waitlist:
            monkeypatch.setattr(overtaking, "monotonic", lambda: self.now)
            self._overtaking = overtaking.Overtaking(self.rules, self._take, lambda: False, look_ahead.LookAhead())
            self._take = self._overtaking.take
        self._events, self._order, self._for_permits = [], itertools.count(), deque()

    def run(self, until=math.inf):
        while True:
            while self.admission.has_free_slot and (given := self._take()):
                self.admission.take_slot()
                self._at(self.now, self._hold_slot(Attempt(self.rules, given) if type(given) is Slice else given))
            look = self._overtaking.next_look() + self.late() if self._overtaking else math.inf
            if (soonest := min(look, self._events[0][0] if self._events else math.inf)) >= until:
                self.now = self.now if until == math.inf else until
                return self
            self.now = max(self.now, soonest)
            if soonest < look:
                self._holder = holder = heapq.heappop(self._events)[2]
                if (time := next(holder, None)) is not None:
                    self._at(time, holder)

    def times(self, **arguments):
        return [at for at, own in self.starts if arguments.items() <= own.items()]

    def ended(self, state):
        return sorted(index for each in self.outcomes if each.state == state for index in self._indexes(each))

    def _indexes(self, outcome):
        return [outcome.slice.block.indexes[at] for at in outcome.slice.positions]

    def _at(self, time, holder):
        heapq.heappush(self._events, (time, next(self._order), holder))

    def _hold_slot(self, attempt):
        admission, variables = self.admission, contextvars.copy_context()
        while attempt.phase is not ENDED:
            if attempt.phase is NEW:
                variables.run(attempt.prepare, self.now)
            elif attempt.phase is BACKING_OFF:
                yield attempt.retry_at
                attempt = attempt.following()
            elif attempt.needs_permit(self.now):
                came_at = self.now
                self._for_permits.append(self._holder)
                if len(self._for_permits) > 1:
                    yield None
                while not admission.is_barred and (due := admission.opens_at(self.now, attempt.costs)) > self.now:
                    yield min(due, self.now + 0.5) + self.late()
                attempt.permit = admission.permit(self.now, attempt.costs, came_at=came_at)
                self._for_permits.popleft()
                if self._for_permits:
                    self._at(self.now, self._for_permits[0])
                yield self.now + self.late()
            elif attempt.begin_step(self.now):
                tenant = str((arguments := attempt.task.slice.arguments).get("tenant"))
                self.starts.append((self.now, arguments))
                self.running[tenant] += 1
                self.most_running[tenant] = max(self.most_running[tenant], self.running[tenant])
                variables.run(attempt.call)
                yield self.now + self._latency
                self.running[tenant] -= 1
                variables.run(attempt.end_step, self.now)
        admission.free_slot()


@pytest.fixture
def simulate(monkeypatch):
    return lambda items, **options: Simulation(monkeypatch, items, **options)


def tokens(size):
    return size


def most_in_a_window(starts, seconds):
    """Takes times with their costs, in order."""
    most = total = first = 0
    for at, cost in starts:
        total += cost
        while at - starts[first][0] >= seconds:
            total, first = total - starts[first][1], first + 1
        most = max(most, total)
    return most


def tenants(**counts):
    return [{"tenant": name} for name, count in counts.items() for _ in range(count)]


@pytest.mark.parametrize("seed", range(30))
def test_no_window_of_any_limit_is_ever_exceeded_and_every_item_ends(simulate, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(values, "_FEWEST_TO_SWEEP", chance.choice([2, 1024]))
    monkeypatch.setattr(look_ahead, "MOST_ITEMS", chance.choice([3, 40, 1000]))
    limits = [
        Limit(f"{chance.choice([1, 3, 20]) * (10 if cost else 1)}/{chance.choice([1, 5])}s", cost=cost, per=per)
        for cost, per in chance.sample([*itertools.product([None, tokens], [None, "{tenant}", "{host}"])], 1 + seed % 4)
    ]
    kinds = chance.choice([2, 30])
    items = [
        {"tenant": chance.randrange(kinds), "host": chance.randrange(3), "size": chance.choice([0, 1, 2.5, 10])}
        for _ in range(150)
    ]

    def serve(arguments, run):
        if chance.random() < 0.1:
            raise Refused(chance.choice([None, "2"]))

    def late():
        return chance.choice([0.001] * 30 + [0.3, 2])

    options = {"width": chance.choice([1, 4, 50]), "adaptive": chance.random() < 0.3, "latency": chance.random() / 2}
    run = simulate(items, rate_limit=limits, retries=20, serve=serve, late=late, **options).run()
    assert run.ended("success") == [*range(150)]
    for limit in limits:
        by_value, rate = defaultdict(list), parse_rate(limit.rate)
        for at, own in run.starts:
            by_value[(limit.per or "").format_map(own)].append((at, own["size"] if limit.cost else 1))
        assert max(most_in_a_window(each, rate.seconds) for each in by_value.values()) <= rate.starts


@pytest.mark.parametrize("seed", range(10))
def test_a_dear_item_that_needs_two_busy_values_is_not_starved_by_a_stream_of_cheap_ones(simulate, seed):
    chance = random.Random(seed)
    limits = [Limit(f"{chance.randint(10, 20)}/s", cost=tokens, per=per) for per in ("{tenant}", "{host}")]
    others = [("a", "y"), ("b", "x")]
    items = [dict(zip(("tenant", "host", "size"), (*chance.choice(others), 1), strict=True)) for _ in range(1000)]
    items.insert(chance.randrange(50, 100), {"tenant": "a", "host": "x", "size": 10})
    run = simulate(items, rate_limit=limits).run()
    assert run.times(size=10)[0] < 4 and run.now > 20


def test_no_value_is_starved_when_slots_are_what_is_short(simulate):
    run = simulate(tenants(big=500, small=5), rate_limit=Limit("50/s", per="{tenant}"), width=2, latency=0.03).run()
    assert run.times(tenant="small")[-1] < 1


@pytest.mark.parametrize("seconds", [1, 60])
def test_whichever_of_two_limits_binds_is_nearly_used_up(simulate, seconds):
    chance = random.Random(1)
    limits = [f"100/{seconds}s", Limit(f"10,000/{seconds}s", cost=tokens)]
    parts = [[chance.uniform(0, 2 * mean) for _ in range(600)] for mean in (70, 140, 10)]
    run = simulate([{"size": size} for part in parts for size in part], rate_limit=limits).run()
    for number, part in enumerate(parts):
        took = run.starts[600 * number + 599][0] - run.starts[600 * number][0]
        assert seconds * max(len(part) / 100, sum(part) / 10_000) / took > 0.95


@pytest.mark.parametrize("place", [0, 25, 49])
def test_tenants_that_are_listed_one_by_one_take_no_longer_than_the_largest(simulate, place):
    counts = {f"t{number}": 490 if number == place else 10 for number in range(50)}
    run = simulate(tenants(**counts), rate_limit=Limit("20/s", per="{tenant}"), width=32).run()
    assert run.now < 1.03 * 490 / 20


def test_no_more_is_read_than_the_look_ahead_allows_which_is_less_for_large_items(simulate, monkeypatch):
    monkeypatch.setattr(look_ahead, "MOST_ITEMS", 100)
    limit = Limit("1/h", per="{tenant}")
    assert len(simulate(tenants(a=500), rate_limit=limit).run(until=60).unread) == 399
    large = [{"tenant": "a", "rows": [{"text": "x" * 100_000}] * 64}] * 500
    assert 485 < len(simulate(large, rate_limit=limit).run(until=60).unread) < 495


def test_a_retry_after_pauses_only_its_value_whose_items_hold_no_slot_meanwhile(simulate):
    def serve(arguments, run):
        if arguments["tenant"] == "a" and run.now < 1:
            raise Refused("30")

    limits = ["40/s", Limit("1000/s", per="{tenant}")]
    run = simulate(tenants(a=20, b=40), rate_limit=limits, width=4, serve=serve, retries=1).run(until=10)
    assert len(run.times(tenant="b")) == 40 and len(run.times(tenant="a")) == 1
    assert run.admission.waits(10) == [Wait("retry_after", value="a", items=20, seconds=pytest.approx(20, abs=0.1))]
    assert run.run().times(tenant="a")[1] >= 30 and len(run.ended("success")) == 60
    assert Counter(each.attempts for each in run.outcomes) == {1: 59, 2: 1}


def test_each_value_finds_its_own_width(simulate):
    def serve(arguments, run):
        if arguments["tenant"] == "narrow" and run.running["narrow"] > 2:
            raise Refused

    limit, items = Limit("9999/s", per="{tenant}"), tenants(narrow=300, wide=1500)
    run = simulate(items, rate_limit=limit, width=32, serve=serve, adaptive=True, latency=0.1).run()
    assert len(run.ended("success")) == 1800 and len(run.starts) < 1840
    assert run.most_running["narrow"] <= 5 and run.most_running["wide"] >= 28


def revoked(arguments, run):
    if arguments["tenant"] == "bad":
        raise PermissionError


@pytest.mark.parametrize("retries", [0, 3])
def test_the_brake_stops_only_the_value_whose_items_fail(simulate, retries):
    items, limit = tenants(good=50, bad=500, other=50), Limit("100/s", per="{tenant}")
    run = simulate(items, rate_limit=limit, stop_after=20, serve=revoked, retries=retries, width=8).run()
    assert len(run.ended("success")) == 100 and 20 <= (failed := len(run.ended("failed"))) <= 28
    assert len(run.times(tenant="bad")) <= 28 * (1 + retries)
    assert run.admission.waits(run.now) == [Wait("stopped", value="bad", items=500 - failed)]


def test_without_per_the_brake_stops_all_and_a_success_ends_a_row(simulate):
    items = (tenants(bad=4) + tenants(good=1)) * 3 + tenants(bad=50, good=5)
    run = simulate(items, stop_after=5, serve=revoked, width=1).run()
    assert (len(run.ended("success")), len(run.ended("failed")), run.admission.is_closed) == (3, 17, True)


def test_a_row_of_failures_and_a_stop_are_remembered_among_many_values(simulate, monkeypatch):
    monkeypatch.setattr(values, "_FEWEST_TO_SWEEP", 2)
    items = [each for n in range(10) for each in tenants(bad=1, **{f"t{n}.{m}": 1 for m in range(9)})]
    run = simulate(items, rate_limit=Limit("999/s", per="{tenant}"), stop_after=3, serve=revoked, width=1).run()
    assert (len(run.times(tenant="bad")), len(run.ended("success"))) == (3, 90)


@pytest.mark.parametrize("per", [None, "{tenant}"])
def test_a_rate_can_be_raised_paused_and_lowered_while_items_wait(simulate, per):
    run = simulate(tenants(a=2000), rate_limit=Limit("1/min", per=per)).run(until=10)
    counts = [len(run.starts)]
    for rate, paused_by in ((Rate(50, 1), None), (Rate(50, 1), "rate_limit"), (Rate(5, 1), None)):
        run.meters[0].rate = rate
        run.admission.steer(run.now, 16, paused_by)
        assert (run.admission.waits(run.now)[:1] == [Wait("paused", limit="rate_limit")]) == bool(paused_by)
        counts.append(len(run.run(until=run.now + 10).starts) - sum(counts))
    assert counts == [1, pytest.approx(495, abs=25), 0, pytest.approx(50, abs=2)]


@pytest.mark.parametrize("per", [None, "{tenant}"])
def test_a_batch_that_is_too_dear_is_halved_until_the_item_that_is_stands_alone(simulate, per):
    items = [{"tenant": "a", "size": size} for size in (4, 4, 4, 11, 4, 4)]
    run = simulate(items, batch_size=6, rate_limit=Limit("10/s", cost=lambda size: sum(size), per=per)).run()
    assert (run.ended("success"), run.ended("failed")) == ([0, 1, 2, 4, 5], [3])
    assert {each.attempts for each in run.outcomes} == {1}
    (error,) = (each.errors[0] for each in run.outcomes if each.errors)
    assert str(error).startswith("the cost of this item is 11, and the rate_limit 10/s allows this task instance only")


def test_a_batch_has_one_value_and_is_capped_by_the_costs_of_its_items(simulate):
    items = [{"tenant": tenant, "size": size} for size in (6, 4, 1, 1, 1, 1, 9, 11, 2) for tenant in "ab"]
    limit = Limit("999/s", cost=lambda size: sum(size), per="{tenant}")
    run = simulate(items, batch_size=3, batch_cost=10, rate_limit=limit).run()
    for tenant in "ab":
        batches = [own for _, own in run.starts if tenant in own["tenant"]]
        assert [own["size"] for own in batches] == [[6, 4], [1, 1, 1], [1, 9], [2]]
        assert {each for own in batches for each in own["tenant"]} == {tenant}
    errors = {str(each.errors[0]).partition(";")[0] for each in run.outcomes if each.errors}
    assert errors == {"the cost of this item is 11, and ItemPolicy.batch_cost is 10"}


def test_a_short_batch_waits_for_batch_wait_and_on_while_its_value_has_calls_waiting():
    policy, held = ItemPolicy(rate_limit=Limit("1/s", per="{tenant}")), {("b",)}
    gatherer = Gatherer(10, 5, None, Charges(policy, {}, dict), held.__contains__)
    for now, tenant in enumerate("abc"):
        assert gatherer.add(Block([now], [{"tenant": tenant}], [()]), now) == []
    due = [[each.charge.values[0] for each in gatherer.short_batches(now, can_more_come=True)] for now in (4, 6, 99)]
    assert due == [[], ["a"], ["c"]]
    assert len(gatherer.short_batches(99, can_more_come=False)) == 1 and not gatherer


def test_a_value_that_is_not_in_use_takes_few_bytes_and_none_once_its_window_has_passed():
    waitlist = Waitlist(8, [Meter(0, "", Rate(10, 60), 0)], adapts=False)

    def bytes_after(numbers, seconds_each):
        for number in numbers:
            waitlist.add(None, Charge((f"tenant-{number}",), (1.0,)), now := number * seconds_each)
            waitlist.end(waitlist.take(now)[1], now)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        first, later = bytes_after(range(5 * 1024), 0), bytes_after(range(5 * 1024, 10 * 1024), 0)
        assert (later - first) / (5 * 1024) < 250
        assert bytes_after(range(10 * 1024, 20 * 1024), 1) < 1.3 * later
    finally:
        tracemalloc.stop()
