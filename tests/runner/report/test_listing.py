"""Listing, downloading and following up a task's items, on a REST API that the test makes up."""

import csv
import io
import zlib

import pytest
from msgspec.structs import replace

from taskiter_runner.core.extent import Selection
from taskiter_runner.core.outcome import Fault
from taskiter_runner.core.outcome_block import FAILED, SUCCESS, OutcomeBlock
from taskiter_runner.report.items.listing import Listing
from taskiter_runner.report.items.search import Search
from taskiter_runner.report.rerun.lost_reply import Before, fate_of
from taskiter_runner.report.tries import find_try
from taskiter_runner.storage import past_tries, reruns
from taskiter_runner.storage.basis import Basis
from taskiter_runner.storage.results.format import to_stored
from taskiter_runner.ui.downloads import failures_as_csv


def with_listing(server, work, try_number=None):
    async def use(rest, task):
        return await work(Listing(rest, await find_try(rest, task, try_number)))

    return server.ask(use, "t")


def downloaded(server, try_number=None):
    async def whole(listing):
        return "".join([text async for text in failures_as_csv(listing, for_people=True)])

    return with_listing(server, whole, try_number)


def test_without_records_the_failures_are_listed_from_the_report_and_an_absent_share_is_unfinished(server, rig):
    outcomes = [rig.outcome(0), rig.failure(1, ValueError("bad"), label="one")]
    server.add("t__shares", "failed", rig.finish(4, outcomes, window=range(2)), 0)
    server.add("t__shares", "queued", None, 1)
    found = with_listing(server, lambda listing: listing.find(Search(), None, 10))
    assert [(row.index, row.state, row.label, row.error_message) for row in found.rows] == [
        (1, "failed", "one", "bad"),
        (2, "unfinished", None, None),
        (3, "unfinished", None, None),
    ]
    assert (found.more, found.next, found.has_only_failures) == (None, None, True)


@pytest.mark.parametrize("share_of", [lambda index: index // 25, lambda index: index % 8], ids=["in a row", "mixed"])
def test_pages_and_counts_cover_each_item_of_the_shares_once_and_a_key_comes_first(server, rig, share_of):
    for number in range(7):  # The eighth has not reported.
        own = [index for index in range(200) if share_of(index) == number]
        outcomes = [rig.failure(at, ValueError()) if at % 5 == 0 else rig.outcome(at) for at in own]
        if own[-1] - own[0] < len(own):
            report = rig.finish(200, outcomes, window=range(own[0], own[-1] + 1))
        else:
            report = replace(rig.finish(200, outcomes), own=Selection(bytes(at in own for at in range(200))).packed)
        server.add("t__shares", "failed", report, number)
        states, keys = [SUCCESS if at % 5 else FAILED for at in own], [str(199 - at) for at in own]
        server.add_records("t__shares", report, OutcomeBlock(own, states, keys=keys), number)
    server.add("t__shares", "queued", None, 7)

    async def paged(listing, search):
        indexes, start = [], None
        while start is not None or not indexes:
            found = await listing.find(search, start, 7)
            indexes += [row.index for row in found.rows]
            start = found.next if found.more is None else found.more
        return indexes

    async def counted(listing):
        first, matches, start = [], 0, None
        while start is not None or not first:
            found = await listing.find(Search(text="37"), start, 0, counts=True)
            first, matches, start = [row.index for row in found.first] + first, matches + found.matches, found.next
        return first, matches

    reported = [index for index in range(200) if share_of(index) < 7]
    for state, expected in {
        None: list(range(200)),
        "failed": [index for index in reported if index % 5 == 0],
        "unfinished": sorted({*range(200)} - {*reported}),
    }.items():
        assert with_listing(server, lambda listing, state=state: paged(listing, Search(state))) == expected
    assert with_listing(server, counted) == ([162, 37], 3)


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_no_cell_is_a_formula_whatever_the_separator_and_each_change_is_noted(server, rig, separator):
    changed = ["=1+1", "+49 170 1", "@bob", "-1+1", " =1", "a;=1+1", 'a;"=1', "a\t@b", "a\n=1", "\uff1d1"]
    texts = [*changed, "-5", "-0.25", "a-b; c", "bob@example.com"]
    report = rig.finish(len(texts), [rig.failure(at, ValueError()) for at in range(len(texts))])
    server.add("t", "failed", report)
    rows = OutcomeBlock(list(range(len(texts))), [FAILED] * len(texts), keys=texts)
    server.add_records("t", report, replace(rows, faults=[Fault("ValueError", text) for text in texts]))
    whole = downloaded(server)
    cells = [cell.lstrip() for row in csv.reader(io.StringIO(whole), delimiter=separator) for cell in row]
    assert {cell for cell in cells if cell.startswith(tuple("=+-@\uff1d"))} <= {"-5", "-0.25"}
    table = list(csv.DictReader(io.StringIO(whole)))
    assert [row["key"].replace("'", "") for row in table] == texts
    assert ["the message and the key" in row["note"] for row in table] == [text in changed for text in texts]


def test_the_csv_of_an_earlier_try_says_what_is_no_longer_kept(server, rig, monkeypatch):
    monkeypatch.setattr(past_tries, "MOST_FAILURES", 20)
    monkeypatch.setattr("taskiter_runner.report.failures.MAX_LISTED", 10)
    rows = OutcomeBlock(list(range(30)), [FAILED] * 30, faults=[Fault("ValueError", "bad")] * 30)
    reporter = rig.start(30, failed_records=lambda: [rows])
    rig.record([rig.failure(index, ValueError("bad")) for index in range(30)])
    reporter.close("failed")
    server.add_try(rig, "t", "failed", 1, 0)
    server.add_try(rig, "t", "queued", 2, 5)
    assert "Beyond the first 20 failures, only the indexes are kept." in server.overview("t", 1).notes
    messages = [row["message"][:9] for row in csv.DictReader(io.StringIO(downloaded(server, 1)))]
    assert messages == ["bad"] * 20 + ["(not kept"] * 10

    past = server.stored["t", -1, "state-store", "taskiter.try-1"]
    past["report"]["failed_bitmap"] = to_stored(zlib.compress(b"\xff" * 3))
    assert "6 more items failed" in downloaded(server, 1).splitlines()[-1]


def test_after_a_lost_reply_a_rerun_is_told_from_a_plain_clear_and_from_nothing(server, rig):
    def fate():
        return server.ask(lambda rest, task: fate_of(rest, task, [Before(-1, first.ti_id, 1)]), "t")

    server.add("t", "failed", first := rig.finish(1, [rig.failure(0, ValueError())]))
    account = server.add_records("t", first, OutcomeBlock([]))
    assert fate() == "untouched"
    request = reruns.Request(version=reruns.VERSION, failed=True, account=account, copied=[], gets_receipt=True)
    stored = {reruns.PENDING_KEY: {"keys": [key := reruns.request_key("a")]}, key: to_stored(request)}
    server.stored |= {("t", -1, "state-store", name): value for name, value in stored.items()}
    assert fate() == "unknown"
    server.add("t", "scheduled", id="cleared", try_number=2)
    assert fate() == "unknown"
    server.stored["t", -1, "state-store", reruns.receipt_key(key)] = to_stored(reruns.Receipt(ti_id="cleared"))
    assert fate() == "begun"
    for since, expected in {1: "begun", 2: "cleared"}.items():
        second = replace(first, ti_id="cleared", try_number=2)
        server.add_records("t", second, OutcomeBlock([]), basis=Basis(since=since))
        assert fate() == expected
