"""What a rerun announces."""

from types import SimpleNamespace

from taskiter_runner.core.outcome_block import HAS_PUSHES, OWES_CALLBACK, SUCCESS, OutcomeBlock
from taskiter_runner.report.rerun.forecast import Unchosen, unchosen_in
from taskiter_runner.report.rerun.plan import InstancePlan, Plan
from taskiter_runner.storage.results.entries import Entries, Entry
from taskiter_runner.storage.results.format import VERSION, Handle
from taskiter_runner.storage.results.pieces import inline_links


def unchosen(chosen, fingerprints, calls, flag=HAS_PUSHES):
    size = len(calls)
    rows = OutcomeBlock([*range(size)], [SUCCESS] * size, fingerprints, tries=[1] * size, calls=calls)
    rows.flags = [flag if call and call[0] == index else None for index, call in enumerate(calls)]
    handle = Handle(VERSION, "d", "r", "work", size, records={"success": inline_links("work", rows, "records")})
    account = SimpleNamespace(start=0, stop=size, try_number=1, state="success")
    return unchosen_in(account, Entries(handle, fetch=None), chosen)


def test_the_rest_of_a_call_and_items_without_a_fingerprint_are_counted():
    calls = [(0, 3)] * 3 + [(3, 2)] * 2 + [None]
    assert unchosen({1}, [7] * 6, calls) == unchosen({0, 1, 4}, [7] * 6, calls) == Unchosen(in_calls=2)
    assert unchosen({5}, [7] * 6, calls) == Unchosen()
    assert unchosen({4}, [0, 7, 0, 16, 0], [(0, 2)] * 2 + [None] * 3) == Unchosen(without_fingerprint=2, in_calls=1)


def test_a_call_whose_callback_has_run_does_not_run_again_for_one_of_its_items():
    assert unchosen({1}, [7] * 3, [(0, 3)] * 3, OWES_CALLBACK) == Unchosen()


def test_a_count_that_is_not_certain_says_so_and_why():
    part = InstancePlan({}, object(), chosen=1, unfinished=2, first=[Entry(3, "failed")])
    assert Plan("work", [part], {}, []).lines()[:3] == [
        "1 item of work will run again:",
        "  work[3], failed",
        "2 unfinished items of work will run.",
    ]
    part.why_more, part.why_fewer, part.unchosen = ["it may grow"], "some", Unchosen(in_calls=3)
    said = "\n".join(Plan("work", [part], {}, []).lines())
    assert said.startswith("At least 1 item of work") and "More may run: it may grow." in said
    assert "will run, except some." in said and "3 other items will run too" in said
