"""Each invariant can fail, and the seeds cover what they are said to."""

import math
from types import SimpleNamespace

import msgspec
import pytest

from taskiter_conformance.chaos import verdict
from taskiter_conformance.chaos.journal import Entry, Journal
from taskiter_conformance.chaos.one_try import Broken
from taskiter_conformance.chaos.order import Found, expected_value
from taskiter_conformance.chaos.plan import FAULTS, MOMENTS, ONLY_GROUPS_FROM, Group, Plan
from taskiter_conformance.chaos.saboteur import Traffic, Write
from taskiter_conformance.proxy import Exchange


class Told(Journal):
    def __init__(self, entries):
        self.entries = [
            Entry(at, 1, event, item, *(rest or [f"execution {item}"])) for at, event, item, *rest in entries
        ]

    def __call__(self, event, step="work"):
        return [entry for entry in self.entries if entry.event == event and step in (None, entry.step)]


def a_try(*entries, fault="sigterm-task", traffic=None, hangs=False, group=None, **facts):
    """A try of two operators at a time, struck mid-item at second 10."""
    plan = msgspec.structs.replace(Plan.of(0), kind="operator", width=2, batch_size=None, group=group)
    usual = {"was_struck": True, "stopped_at": 10, "last_seen_alive": 11, "starved": 0, "left": [], "held": 5}
    return SimpleNamespace(
        plan=plan,
        strike=msgspec.structs.replace(plan.strikes[-1], fault=fault, moment="mid-item", hangs=hangs),
        journal=Told(entries),
        saboteur=SimpleNamespace(traffic=traffic or Traffic(), reached_at=10),
        **{**usual, **facts},
    )


def ran(*finishes):
    return [entry for item, at in enumerate(finishes) for entry in [(at - 0.1, "start", item), (at, "finish", item)]]


def may_repeat(tried, *items):
    try:
        verdict.check_repeats(a_try(*[(20, "start", item) for item in items]), list(verdict.promises_of(tried)))
    except Broken:
        return False
    return True


@pytest.mark.parametrize(
    ("tried", "complaint"),
    [
        (a_try(traffic=Traffic(reported_success=True)), "reported success"),
        (a_try(left=["sleep"]), "were left"),
        (a_try((10.1, "on_kill", 1), (10.2, "on_kill", 1)), "more than once"),
        (a_try((9, "held", 5)), "did not run"),
        (a_try(last_seen_alive=13.1), "lived 3.10 s"),
        (a_try(last_seen_alive=13.6, starved=0.5), "lived 3.60 s"),
        (a_try(last_seen_alive=13.5, traffic=Traffic(all_writes=[Write(10, 14)])), "lived 3.50 s"),
        (a_try(last_seen_alive=13.5, traffic=Traffic(all_writes=[Write(10, 12.5)]), fault="timeout"), "for 0.40 s"),
        (a_try((10, "handled", -1), *[(10.1, "start", item) for item in range(3)]), "started after"),
    ],
)
def test_a_bad_stop_is_named(tried, complaint):
    with pytest.raises(Broken, match=complaint):
        verdict.check_stop(tried)


def test_a_hard_kill_may_repeat_only_the_last_two_seconds():
    tried = a_try(*ran(7.9, 8.1), fault="sigkill-task")
    assert may_repeat(tried, 1) and not may_repeat(tried, 0)


def test_time_spent_waiting_for_the_api_is_not_counted_twice():
    writes = [Write(8, 9, True), Write(8.5, 9, True), Write(11, 20, True)]
    tried = a_try(*ran(6.9, 7.1), fault="sigkill-task", traffic=Traffic(writes))
    assert may_repeat(tried, 1) and not may_repeat(tried, 0)


def test_what_the_server_took_may_never_repeat():
    assert not may_repeat(a_try(*ran(9.9), fault="sigkill-task", traffic=Traffic(stored={0})), 0)


def test_a_signal_may_repeat_only_as_many_as_can_have_been_in_flight():
    tried = a_try(*ran(9.7, 9.8, 9.9), (9.9, "start", 3))
    assert may_repeat(tried, 2, 3) and not may_repeat(tried, 1, 2, 3)


def test_only_a_task_with_a_child_may_drop_its_last_tenth_of_a_second():
    entries = [*ran(9.85, 9.95), (9.96, "start", 2), (9.96, "start", 3), (10, "sigterm", -1)]
    with_child = a_try(*entries, (9.96, "child", -1))
    assert may_repeat(with_child, 1) and not may_repeat(with_child, 0)
    assert not may_repeat(a_try(*entries), 1)


def test_a_try_that_ends_by_itself_may_repeat_nothing_unless_its_last_write_failed():
    ended = {"fault": "api-errors", "stopped_at": math.inf}
    assert not may_repeat(a_try(*ran(12), traffic=Traffic([Write(10, 11), Write(13, 14, True)]), **ended), 0)
    assert may_repeat(a_try(*ran(12), traffic=Traffic([Write(10, 11, True), Write(13, 14)]), **ended), 0)


FORK = Group("nested", has_last=True, reruns_from_work=False)


@pytest.mark.parametrize(("stored", "again"), [("first", "first"), ("side1", "side1"), ("work", "carry")])
def test_a_stored_step_may_not_repeat_nor_one_that_only_gives_it_a_value(stored, again):
    traffic = Traffic(stored_steps={"name"})
    tried = a_try((9.9, "finish", 0, "name", stored), fault="sigkill-task", traffic=traffic, group=FORK)
    promises = list(verdict.promises_of(tried))
    verdict.check_repeats(a_try((20, "start", 0, "", "last"), group=FORK), promises)
    with pytest.raises(Broken, match=f"items 0 ran again at the step {stored}"):
        verdict.check_repeats(a_try((20, "start", 0, "", again), group=FORK), promises)


def test_only_an_item_that_has_moved_and_is_unfinished_may_start_anew():
    promises = [verdict.Promise({0, 1, 2, 3}, "", step="first"), verdict.Promise({0, 2}, "")]
    verdict.release_unfinished({0, 1}, promises, ["first", "work"])
    assert [promise.items for promise in promises] == [{0, 2, 3}, {0, 2}]


@pytest.mark.parametrize(
    ("taken", "complaint"),
    [
        ("a-work a-side0", "in place of"),
        ("a-work a-side1 a-side0", "in place of"),
        ("b-work a-side0 a-side1", "a value of item 1"),
        ("c-work a-side0 a-side1", "out of date"),
    ],
)
def test_a_step_that_gets_a_wrong_value_is_named(taken, complaint):
    executions = {"a-work": 0, "a-side0": 0, "a-side1": 0, "b-work": 1}
    verdict.check_taken(a_try((1, "took", 0, "a-work a-side0 a-side1", "last"), group=FORK), executions)
    with pytest.raises(Broken, match=complaint):
        verdict.check_taken(a_try((1, "took", 0, taken, "last"), group=FORK), executions)


def test_some_low_seeds_are_groups_and_all_high_ones():
    assert sum(Plan.of(seed).group is not None for seed in range(70)) == 20
    assert all(Plan.of(ONLY_GROUPS_FROM + seed).group for seed in range(70))


def refusing(*bodies, **traffic):
    return Traffic(refused=[Exchange("PUT /slot", {}, body, 10) for body in bodies], **traffic)


@pytest.mark.parametrize(
    ("traffic", "hangs", "state", "complaint"),
    [
        (Traffic(largest_write=200_001), False, "success", "200,001 bytes"),
        (refusing(b"a", b"a", stored={0, 1}), False, "success", "repeated as it was"),
        (refusing(b"a", b"b", stored={0, 1}), False, "up_for_retry", "because a write was refused"),
        (refusing(b"a", stored={1}), False, "success", "items 0 have no checkpoint"),
        (refusing(b"a"), True, "success", "items 1 have no checkpoint"),
    ],
)
def test_a_write_that_is_too_large_or_blocks_later_ones_is_named(traffic, hangs, state, complaint):
    with pytest.raises(Broken, match=complaint):
        verdict.check_writes(a_try(*ran(9, 11), fault="too-large", traffic=traffic, hangs=hangs), state, [])


def test_a_try_that_fails_for_a_cleared_upstream_must_say_so():
    tried = a_try(fault="upstream-cleared")
    verdict.check_cleared_upstream(tried, "up_for_retry", [], "the values of shared changed while this task read them")
    with pytest.raises(Broken, match="did not say so"):
        verdict.check_cleared_upstream(tried, "up_for_retry", [], "IndexError: 4")


@pytest.mark.parametrize(
    ("entries", "complaint"),
    [
        ([(1, "opened", 0), (2, "closed", 0), (2, "closed", 0)], "closed more than once"),
        ([(1, "opened", 0), (1, "opened", 1), (2, "closed", 0)], "1 of 2 sources and resources were not closed"),
        ([(9, "used late", -1)], "while an item was using it"),
    ],
)
def test_a_resource_that_is_not_closed_exactly_once_is_named(entries, complaint):
    with pytest.raises(Broken, match=complaint):
        verdict.check_closing(a_try(*entries))


def test_only_a_kill_of_the_task_itself_may_leave_a_resource_open():
    verdict.check_closing(a_try((1, "opened", 0), fault="sigkill-task"))
    with pytest.raises(Broken, match="not closed"):
        verdict.check_closing(a_try((1, "opened", 0), fault="sigkill-supervisor"))


@pytest.mark.parametrize(
    ("records", "complaint"),
    [
        (verdict.TryRecords(False, {(0, 2)}), "items 0 succeeded, which they did not"),
        (verdict.TryRecords(True, {(0, 1)}), "items 1 are in the checkpoint, and not in"),
        (verdict.TryRecords(False, {(0, 1)}), "had time to store its last records"),
        (None, "had time to store its last records"),
    ],
)
def test_false_or_missing_records_of_a_try_are_named(records, complaint):
    with pytest.raises(Broken, match=complaint):
        verdict.check_records(a_try(traffic=Traffic(stored={0, 1})), records, {(0, 1), (1, 1)})


@pytest.mark.parametrize(
    ("position", "change", "complaint"),
    [
        (0, None, "1 records of 2"),
        (0, {"value": "None"}, "differs from a clean run"),
        (0, {"execution": "1-earlier"}, "from before a clear"),
        (0, {"try_number": 1}, "record of item 1 has"),
        (0, {"key": 0}, "has 0 in place of '1'"),
        (1, {"input": None}, "record of item 0 has"),
    ],
)
def test_a_short_wrong_or_stale_result_or_record_is_named(position, change, complaint):
    plan, items = msgspec.structs.replace(Plan.of(0), keyed=True, lost=[0]), [[1, "b"], [0, "a"]]
    found = [
        Found("1", "success", 2, None, None, repr(expected_value(plan, items[0], [])), "2-later"),
        Found("0", "failed", 2, {"item": items[1]}, "ConnectionError: as planned", None, None),
    ]
    verdict.check_results(found, plan, items, [], {"2-later": 1})
    found[position : position + 1] = [msgspec.structs.replace(found[position], **change)] if change else []
    with pytest.raises(Broken, match=complaint):
        verdict.check_results(found, plan, items, [], {"2-later": 1})


@pytest.mark.parametrize("first", [0, 123_457])
def test_sixty_seeds_in_a_row_have_every_fault_at_every_moment(first):
    strikes = [Plan.of(seed).strikes[-1] for seed in range(first, first + 60)]
    assert len({(strike.fault, strike.moment) for strike in strikes}) == len(FAULTS) * len(MOMENTS)
    assert Plan.of(first) == Plan.of(first)
