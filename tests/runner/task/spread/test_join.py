import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from taskiter_runner.storage.results.format import Handle
from taskiter_runner.storage.results.summary import Identity, read_summary
from taskiter_runner.storage.xcom_access import XComOwner
from taskiter_runner.task.handles import Results
from taskiter_runner.task.spread.dealing import in_runs, window
from taskiter_runner.task.spread.join import Join, SharesFailed, SharesUnusable

SHARES = XComOwner("dag", "run", "t__shares")
STORED = json.loads((Path(__file__).parent / "summary-v1.json").read_text())
SAMPLE = read_summary(STORED, SHARES)
INPUT = SAMPLE.identity.input


def empty(items):
    return Results(Handle(4, "dag", "run", "t", items))


def summaries(across, total, **fields):
    windows = [window(number, across, total) for number in range(across)]
    return [
        replace(SAMPLE, number=number, across=across, total=total, start=each.start, stop=each.stop, **fields)
        for number, each in enumerate(windows)
    ]


def dealt(number, across, total):
    own = in_runs(number, across, total).packed
    return replace(SAMPLE, number=number, across=across, total=total, start=0, stop=total, own=own)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 40), st.integers(0, 300))
def test_windows_are_even_and_cover_each_index_once(across, total):
    windows = [window(number, across, total) for number in range(across)]
    assert [index for each in windows for index in each] == list(range(total))
    assert max(map(len, windows)) - min(map(len, windows)) <= 1
    assert not window(across, across, total)
    assert len(Join("t", across).tiling(summaries(across, total), INPUT)) == across
    assert len(Join("t", across).tiling([dealt(each, across, total) for each in range(across)], INPUT)) == across


def test_a_summary_of_the_first_format_is_joined():
    results = Join("t", 2).results(summaries(2, 6), empty(6), "34%")
    assert (results.handle.items, results.skipped, results.failed, results.assets.successes) == (6, 0, 2, 4)
    assert [link.count for link in results.handle.values] == [2, 2]


def test_a_packed_summary_of_the_second_format_opens():
    stored = json.loads((Path(__file__).parent / "summary-v2.json").read_text())
    assert read_summary(stored, SHARES) == replace(SAMPLE, version=2, result=replace(SAMPLE.result, version=2))


@pytest.mark.parametrize("stored", [None, "s3://gone", {**STORED, "version": 5}, {**STORED, "parts": 1}])
def test_an_unknown_or_damaged_summary_is_refused(stored):
    with pytest.raises(ValueError, match=r"format version|damaged"):
        read_summary(stored, SHARES)


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (summaries(3, 9)[::2], r"t__shares\[1\] left no result.*Clear t__shares\[1\] with downstream"),
        (summaries(2, 9) + summaries(3, 9)[2:], r"t__shares\[0, 1\] ran when t was spread across 2, and now it is 3"),
        (summaries(3, 9)[:2] + summaries(3, 10)[2:], "inputs of different lengths. Clear t__shares with"),
        (summaries(3, 9)[:1] + summaries(3, 8)[1:], "inputs of different lengths"),
        ([*summaries(3, 9)[:2], dealt(2, 3, 9)], "disagree on whose each item is.*Clear t__shares with"),
        (summaries(3, 9, identity=replace(SAMPLE.identity, input="old")), "another input than t has now"),
    ],
)
def test_shares_that_do_not_tile_the_present_input_are_refused(found, message):
    with pytest.raises(SharesUnusable, match=message):
        Join("t", 3).tiling(found, INPUT)


@pytest.mark.parametrize(
    ("states", "kind", "message"),
    [
        ({0: "success", 1: "failed"}, SharesFailed, r"t__shares\[1\] failed"),
        ({0: None, 1: "success"}, SharesUnusable, r"t__shares\[0\] did not succeed"),
        ({0: "success"}, SharesUnusable, "this run has fewer shares"),
        ({0: "success", 1: "removed"}, SharesUnusable, "this run has fewer shares"),
    ],
)
def test_every_share_must_have_succeeded(states, kind, message):
    with pytest.raises(SharesUnusable, match=message) as raised:
        Join("t", 2).check_states(states)
    assert raised.type is kind


def given_a(rate):
    return Identity(INPUT, rate, {"the argument 'rate'": rate, "the param 'day'": "the same"})


def ran_with(*identities):
    return [replace(share, identity=each) for share, each in zip(summaries(3, 9), identities, strict=True)]


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (ran_with(*map(given_a, "aab")), r"values of the argument 'rate'\. Clear t__shares\[0, 1\] with downstream"),
        (ran_with(*map(given_a, "aac")), "Clear t__shares with downstream"),
        (ran_with(Identity(INPUT, "a"), *map(given_a, "bb")), r"a partial argument or a param\. Clear t__shares\[0\]"),
    ],
)
def test_shares_that_ran_with_different_arguments_are_refused(found, message):
    with pytest.raises(SharesUnusable, match=message):
        Join("t", 3).check_arguments(found, given_a("b"))


def test_shares_that_agree_are_joined_whichever_release_ran_them_and_whatever_was_edited_since():
    Join("t", 3).check_arguments(ran_with(*map(given_a, "aaa")), given_a("b"))
    Join("t", 3).check_arguments(ran_with(SAMPLE.identity, *[given_a(SAMPLE.identity.arguments)] * 2), given_a("b"))


def test_an_error_stays_small_with_many_shares():
    with pytest.raises(SharesUnusable, match=r"1,000 of 3,000 items failed, and 30 may.*9 and 990 more\]") as raised:
        Join("t", 1000).results(summaries(1000, 3000), empty(3000), "1%")
    assert len(str(raised.value)) < 300
