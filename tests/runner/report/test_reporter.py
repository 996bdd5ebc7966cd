import gc
import json
import random
import threading
import time
import weakref
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pydantic
import pytest

from taskiter_runner.core.block import Block
from taskiter_runner.core.outcome import Outcome
from taskiter_runner.engine.running import Running
from taskiter_runner.report import text
from taskiter_runner.report.causes import ids_of
from taskiter_runner.report.format import Counts, UnfinishedItem, UnreadableReport, decode, encode
from taskiter_runner.report.pace import pace_of
from taskiter_runner.report.shares import add_up
from taskiter_runner.report.unfinished import MOST_BLOCKS, MOST_NAMED

SAMPLE = json.loads(Path(__file__).with_name("report-v1.json").read_text())


def assert_same(report, stored):
    later_counts = msgspec.to_builtins(Counts())
    assert msgspec.json.decode(msgspec.json.encode(encode(report))) == stored | {
        "counts": later_counts | stored["counts"]
    }


def task_of(block, position):
    return SimpleNamespace(index=block.indexes[position], label=None, slice=block.single(position))


def test_every_outcome_is_counted_once(rig):
    outcomes = [
        rig.outcome(0),
        rig.outcome(1, attempts=3),
        rig.outcome(2, "skipped"),
        rig.outcome(3, kept=True, seconds=99),
        rig.failure(4, ValueError("bad"), attempts=2),
    ]
    report = rig.finish(6, outcomes)
    assert report.counts == Counts(success=2, kept=1, skipped=1, failed=1, retries=3)
    assert (report.map.success, report.map.failed) == ([1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 1, 0])
    assert (report.map.kept, report.map.skipped) == ([0, 0, 0, 1, 0, 0], [0, 0, 1, 0, 0, 0])
    assert sum(report.latency) == sum(report.timeline.ended) == len(report.slowest) == 4
    assert report.cut == []


def test_percentiles_and_slowest_items_match_the_durations(rig):
    draw = random.Random(1)
    outcomes = [rig.outcome(index, seconds=draw.lognormvariate(-3, 1)) for index in range(5000)]
    outcomes[7].seconds, outcomes[8].seconds = 0.0, 1e7
    reporter = rig.start(5000)
    for at in range(0, 5000, 250):
        rig.record(outcomes[at : at + 250])
    reporter.close("success")
    ordered = sorted(outcomes, key=lambda outcome: outcome.seconds)
    assert [item.index for item in rig.report.slowest] == [outcome.index for outcome in ordered[:-11:-1]]
    assert pace_of(rig.report).median_seconds == pytest.approx(ordered[2500].seconds, rel=0.1)
    assert pace_of(rig.report).p95_seconds == pytest.approx(ordered[4750].seconds, rel=0.1)


def test_failures_group_by_the_shape_of_their_message(rig):
    errors = [OSError(f"404 Client Error for url: https://x.example/users/{name}") for name in ("ann", "bob", "cy")]
    errors += [OSError("503 Client Error for url: https://x.example/users/di")]
    errors += [KeyError("a1"), KeyError("b2"), ValueError("row 404 is bad"), ValueError("row 17 is bad")]
    report = rig.finish(8, map(rig.failure, range(8), errors))
    found = [(cause.type, cause.count) for cause in report.causes]
    assert found == [("OSError", 3), ("KeyError", 2), ("ValueError", 2), ("OSError", 1)]
    assert report.causes[0].where.startswith("conftest.py:")
    assert report.causes[0].traceback.endswith("/users/ann")


@pytest.mark.parametrize(
    ("kind", "messages", "counts"),
    [
        (KeyError, ["email", *["phone"] * 3, "zip", "zip"], [3, 2, 1]),
        (KeyError, [7, 401, 404, 500, "503"], [5]),
        (KeyError, ["ann", "bob", "cy", "di", "ed", "flo", "ann"], [7]),
        (ValueError, ["404 is no id", "500 is no id", "17 is no id"], [3]),
        (ValueError, [f"the CRM returned {n} for user {user}" for user in (17, 503) for n in (404, 429)], [2, 2]),
        (ValueError, ["fetching 7 failed (404)", "fetching 8 failed (429)", "fetching 9 failed (503)"], [1, 1, 1]),
        (ValueError, ["got 500 rows", "got 404 rows", "got 3 rows"], [3]),
        (ValueError, [f"cannot greet {name}" for name in ("Al", "Bo", "Cy", "Di Eve", "Flo", "Gil", "Hal")], [7]),
        (ValueError, [f"{name} is banned" for name in ("Al", "Bo", "Cy", "Di Eve", "Flo", "Gil")], [6]),
        (ValueError, ["404:Not Found", "503:Service Unavailable", "404, message='x'", "500, message='x'"], [1] * 4),
        (ValueError, ["got status 404", "got status 503"], [1, 1]),
        (type("HTTPError", (Exception,), {}), [404, 404, 503], [2, 1]),
    ],
)
def test_a_few_quoted_words_and_statuses_are_told_apart_and_ids_are_not(rig, kind, messages, counts):
    outcomes = [rig.failure(index, kind(message)) for index, message in enumerate(messages)]
    whole = rig.finish(len(outcomes), outcomes)
    shares = [
        rig.finish(len(outcomes), outcomes[part], window=range(99)[part])
        for part in (slice(1), slice(1, len(outcomes)))
    ]
    for report in (whole, add_up(shares, "failed")):
        assert [cause.count for cause in report.causes] == counts
        assert [cause.varies for cause in report.causes] == [len(counts) == 1 or "CRM" in str(messages[0])] * len(
            counts
        )
        known = {cause.id for cause in report.causes}
        assert [failure.cause for failure in report.failures] == [ids_of(one.fault).among(known) for one in outcomes]


def test_an_item_that_is_overdue_is_named_and_leaves_no_time_to_tell(rig):
    hung = task_of(Block([7], [{}], [()], keys=["a-7"]), 0)
    reporter = rig.start(3000, longest_running=lambda _: [(hung, 0.0)])
    rig.record([rig.outcome(index) for index in range(8, 20)])
    rig.now = 10
    rig.record([rig.outcome(0)])
    reporter.tick()
    assert rig.log[-1].text.endswith(" left; running longest: fetch[7] (a-7) for 10 s")
    rig.record([rig.outcome(index) for index in range(20, 3000)])
    rig.now = 20
    reporter.tick()
    assert rig.log[-1].text.endswith("/s; running longest: fetch[7] (a-7) for 20 s")


def test_shares_add_up_only_the_time_and_the_width_that_they_had_together(rig):
    def share(began, seconds):
        rig.now = began
        reporter = rig.start(10)
        rig.now += seconds
        rig.record([rig.outcome(0)])
        reporter.close("success")
        return rig.report

    whole = add_up([share(720, 4), share(0, 10), share(5, 10), share(6, 1)], "success")
    assert (whole.seconds, whole.concurrency, sum(whole.timeline.ended)) == (19, 12, 4)
    assert len(whole.timeline.ended) * whole.timeline.step == pytest.approx(19, abs=0.5)


def test_one_line_of_code_cannot_crowd_out_other_causes(rig):
    wordy = [rig.failure(n, ValueError("x" * (n + 1))) for n in range(100)]
    report = rig.finish(101, [*wordy, rig.failure(100, KeyError("late"))])
    assert (report.causes[0].count, report.causes[0].message) == (92, "(various other messages)")
    assert report.causes[-1].type == "KeyError"


@pytest.mark.parametrize("seed", range(5))
def test_the_variants_of_a_name_leave_room_for_the_real_causes_of_the_same_line(rig, seed):
    real = ["the disk is full", "no route to host", "quota exceeded", "the login has expired"]
    messages = [*real, *(f"cannot greet {first}{last}" for first in "ABCDE" for last in "lmnop")]
    random.Random(seed).shuffle(messages)
    report = rig.finish(len(messages), (rig.failure(n, ValueError(each)) for n, each in enumerate(messages)))
    assert [cause.count for cause in report.causes] == [25, 1, 1, 1, 1]
    assert {cause.message for cause in report.causes[1:]} == set(real)


def test_the_errors_of_pydantic_are_told_apart_by_field_and_kind(rig):
    class User(pydantic.BaseModel):
        email: str
        age: int

    def failure(index, fields):
        with pytest.raises(pydantic.ValidationError) as raised:
            User(**fields)
        return rig.outcome(index, "failed", error=raised.value)

    given = [*({"age": n} for n in range(3)), *({"email": "a", "age": word} for word in "xy"), {"email": "a"}]
    lines = text.summary(rig.finish(6, map(failure, range(6), given)))
    assert [
        line.partition(" (at")[0].replace("ValidationError: 1 validation error for ", "") for line in lines[3:8:2]
    ] == [
        "  3 x User: email: Field required",
        "  2 x User: age: Input should be a valid integer, unable to parse string as an integer",
        "  1 x User: age: Field required",
    ]


def test_a_report_of_many_failures_is_bounded_says_so_and_keeps_every_index(rig):
    draw = random.Random(2)
    failed = sorted(draw.sample(range(1_000_000, 2_000_000), 30_000))
    kinds = [type(f"Error{n}", (Exception,), {})("x" * 3000) for n in range(50)]
    reporter = rig.start(2_000_000, range(1_000_000, 2_000_000))
    rig.record([rig.outcome(index, "failed", error=draw.choice(kinds), label="l" * 999) for index in failed])
    reporter.close("failed")
    report = rig.report
    assert list(report.failed_indexes()) == failed
    assert report.cut == ["causes", "failures"]
    assert sum(cause.count for cause in report.causes) == 30_000
    assert len(json.dumps(rig.sent[-1].value)) < 320_000
    assert sum(line.error is not None for line in rig.log) == 3 * 21
    assert len(rig.log) < 150


def test_a_report_without_failures_stays_small_however_long_the_task(rig):
    reporter = rig.start(10**9)
    for hour in range(100):
        rig.now = hour * 3600.0
        rig.record([rig.outcome(hour * 10**7)])
    reporter.close("stopped")
    assert len(json.dumps(rig.sent[-1].value)) < 16_000
    assert sum(rig.report.timeline.ended) == 100


def test_a_live_report_cuts_a_large_bitmap_and_the_final_one_has_it_whole(rig, monkeypatch):
    monkeypatch.setattr("taskiter_runner.report.reporter.LIVE_BITMAP_BYTES", 50)
    failed = sorted(random.Random(3).sample(range(5000), 500))
    reporter = rig.start(5000)
    rig.record([rig.outcome(index, "failed") for index in failed])
    rig.now = 1
    reporter.tick()
    assert "failed_bitmap" in rig.report.cut
    assert list(rig.report.failed_indexes()) == [index for index in failed if index < 400]
    reporter.close("failed")
    assert "failed_bitmap" not in rig.report.cut
    assert list(rig.report.failed_indexes()) == failed


def test_secrets_are_masked_even_where_the_text_is_cut(rig):
    from airflow.sdk._shared.secrets_masker import _secrets_masker

    _secrets_masker().add_mask("hunter2-correct-horse")
    failure = rig.failure(0, ValueError("x" * 285 + "hunter2-correct-horse"), label="y" * 110 + "hunter2-correct-horse")
    report = rig.finish(1, [failure])
    assert "hunter2" not in json.dumps(encode(report))
    assert report.failures[0].label.endswith("y***")


def test_unprintable_errors_and_labels_are_still_reported(rig):
    class Mute(Exception):
        def __str__(self):
            raise RuntimeError

    odd = rig.failure(1, ValueError("a\0b\udc80\x1b[2J"), label="two\nlines")
    report = rig.finish(2, [rig.failure(0, Mute()), odd])
    assert [failure.label for failure in report.failures] == [None, "two lines"]
    assert report.failures[1].message == "a\ufffdb\ufffd\ufffd[2J"


def test_no_exception_is_kept(rig):
    class Heavy(Exception):
        pass

    failure = rig.failure(0, Heavy())
    error = weakref.ref(failure.error)
    rig.start(1)
    rig.record([failure])
    rig.log.clear()
    del failure
    gc.collect()
    assert error() is None


def test_progress_is_steady_and_storing_slows_down(rig):
    reporter = rig.start(72_000)
    for tick in range(36_000):
        rig.now = (tick + 1) / 10
        rig.record([rig.outcome(tick)])
        reporter.tick()
    assert len(rig.log) == pytest.approx(360, abs=5)
    assert rig.log[1].text == "fetch: 100/72,000 done (0%), 0 failed, 0 skipped, 4 running, 10/s, about 1 h 59 min left"
    assert 240 < len(rig.sent) < 310


def test_a_stalled_task_has_no_rate_and_no_time_left(rig):
    reporter = rig.start(500)
    rig.record([rig.outcome(index) for index in range(100)])
    for rig.now in range(1, 20):
        reporter.tick()
        assert pace_of(rig.report).seconds_left is None or rig.now < 3
    assert text.progress(rig.report).endswith(" 4 running, 0/s")


def test_the_time_left_falls_between_the_bursts_of_a_limit_and_covers_a_retry_that_is_due_later(rig):
    reporter, left = rig.start(1000), []
    for rig.now in range(1, 240):
        if rig.now % 60 == 0:
            rig.record([rig.outcome(rig.now + index) for index in range(50)])
        reporter.tick()
        left += [pace_of(rig.report).seconds_left] * (rig.now > 70)
    assert left == sorted(left, reverse=True)
    (report := rig.report).unfinished = [UnfinishedItem(0, retry_in=3600)]
    assert pace_of(report).seconds_left == 3600


def test_kept_items_do_not_flatter_the_rate(rig):
    reporter = rig.start(1000)
    rig.now = 5
    rig.record([rig.outcome(index, kept=index < 900) for index in range(920)])
    reporter.tick()
    assert (pace_of(rig.report).items_per_second, pace_of(rig.report).seconds_left) == (4, 20)


def test_stored_outcomes_count_as_kept_only_once_checked_and_the_time_left_goes_by_those_that_were(rig):
    reporter = rig.start(201, presumed=range(200))
    rig.now = 1
    rig.record([rig.outcome(200)])
    reporter.tick()
    assert (rig.report.counts.done, rig.report.counts.unchecked, pace_of(rig.report).seconds_left) == (1, 196, None)
    rig.now = 10
    rig.record([rig.outcome(index, kept=index % 5 == 0) for index in range(40)], settled=range(40))
    reporter.tick()
    assert text.progress(rig.report).startswith("41/201 done (20%), 8 kept, 156 stored and yet to be checked, ")
    assert sum(rig.report.map.kept) == 8
    assert pace_of(rig.report).seconds_left == pytest.approx(128 / 3.3, rel=0.05)


def test_the_items_of_a_source_that_hang_in_a_retry_are_running_and_not_kept(rig):
    reporter = rig.start(None, presumed=range(100))
    rig.extent.reach(10)
    rig.record([rig.outcome(index, kept=True) for index in range(6)], settled=range(6))
    rig.now = 1
    reporter.tick()
    assert (rig.report.counts, rig.report.without_outcome) == (Counts(kept=6, running=4, unchecked=94), 4)


@pytest.mark.parametrize("width", [1, 4, 16])
def test_the_time_left_of_slow_items_falls_between_their_waves(rig, width):
    reporter, end = rig.start(40, concurrency=lambda: width), 30 * -(-40 // width)
    for rig.now in range(1, end):
        if rig.now % 30 == 0:
            first = (rig.now // 30 - 1) * width
            rig.record([rig.outcome(index, seconds=30) for index in range(first, first + width)])
        reporter.tick()
        report = rig.report
        if report.counts.done:
            assert pace_of(report).seconds_left == pytest.approx(end - report.seconds, rel=0.07, abs=1)
        else:
            assert pace_of(report).seconds_left is None


def test_the_slowest_items_are_named_by_their_keys(rig):
    outcomes = [rig.outcome(0, key="a-0", seconds=2), rig.outcome(1, key="a-1", label="Ann"), rig.outcome(2, key=9)]
    assert [item.label for item in rig.finish(3, outcomes).slowest] == ["a-0", "Ann", None]


def test_items_that_run_wait_for_a_retry_or_have_not_started_are_named(rig):
    block = Block([0, 1, 2, 3], [{"n": n, "password": "p"} for n in range(4)], [()] * 4, keys=["a", "b", "c", None])
    running, rig.now = Running(), time.monotonic()
    reporter = rig.start(9, longest_running=lambda _: [(task_of(block, 1), rig.now)], due_retries=running.due_retries)
    reporter.expect(block)
    running.note_retry(Outcome(None, block.single(2), [None], {0: OSError("busy")}, attempts=2), rig.now + 61)
    rig.record([rig.outcome(0)])
    rig.now += 1
    reporter.tick()
    assert [(item.key, item.preview, item.is_running, item.attempts) for item in rig.report.unfinished] == [
        ("b", None, True, None),
        ("c", None, False, 2),
        (None, "{'n': 3, 'password': '***'}", False, None),
    ]
    assert ", 1 waiting for a retry, " in text.progress(rig.report)
    assert text.summary(rig.report)[-2:] == ["Waiting for a retry:", "  in 1 min 0 s  fetch[2] (c): OSError: busy"]
    rig.now += 61
    reporter.tick()
    assert (rig.report.counts.retrying, rig.report.unfinished[1].error) == (0, None)


def test_items_that_never_end_leave_only_some_names_in_memory(rig):
    class Document:
        pass

    reporter, alive = rig.start(20_000), weakref.WeakSet()
    for start in range(0, 20_000, 100):
        indexes = list(range(start, start + 100))
        arguments = [{"document": Document()} for _ in indexes]
        alive.update(each["document"] for each in arguments)
        reporter.expect(Block(indexes, arguments, keys=[f"k{index}" for index in indexes]))
    reporter.close("failed")
    assert len(alive) == 100 * MOST_BLOCKS
    assert len(reporter._unfinished._items) == MOST_NAMED + 100 * MOST_BLOCKS
    assert [item.key for item in rig.report.unfinished] == [f"k{index}" for index in range(500)]


def test_a_failing_channel_costs_one_warning_and_not_the_task(rig):
    rig.send = lambda message: 1 / 0
    reporter = rig.start(5)
    for rig.now in range(1, 9):
        reporter.tick()
    reporter.close("success")
    assert sorted(line.text for line in rig.log if line.error) == [
        "Could not report progress; the items are not affected",
        "Could not store the final report; the items are not affected",
    ]


def test_a_stopped_task_does_not_wait_for_the_server_and_its_final_report_lands_last(rig, monkeypatch):
    monkeypatch.setattr("taskiter_runner.report.reporter.STOPPED_CLOSE_SECONDS", 0.01)
    asked, answer, both = threading.Event(), threading.Event(), threading.Event()

    def slow(message):
        if message.value["state"] == "running":
            asked.set()
            answer.wait()
        rig.sent.append(message)
        if len(rig.sent) == 3:
            both.set()

    rig.send = slow
    reporter = rig.start(5)
    rig.now = 1
    threading.Thread(target=reporter.tick, daemon=True).start()
    assert asked.wait(30)
    reporter.close("stopped")
    assert "was not stored within" in rig.log[-1].text
    answer.set()
    assert both.wait(30)
    rig.now = 100
    reporter.tick()
    assert [message.value["state"] for message in rig.sent] == ["running", "stopped", "stopped"]


def test_an_empty_share_is_reported(rig):
    assert text.progress_bar(rig.finish(0, [], "success"), 4) == "[####] 0/0 done (100%), 0 failed, 0 skipped, 0/s"


def test_a_stored_report_of_version_1_can_be_read():
    report = decode(SAMPLE)
    assert list(report.failed_indexes()) == [13, 18]
    assert text.summary(report)[0] == "fetch failed after 1 s: 10 items, 8 succeeded, 2 failed"
    assert_same(report, SAMPLE)


def test_a_stored_report_with_all_that_version_2_added_can_be_read():
    stored = json.loads(Path(__file__).with_name("report-v2-live.json").read_text())
    report = decode(stored)
    assert text.progress(report).endswith("running longest: fetch[19] (batch of 1) for 4.5 s")
    assert_same(report, stored)


@pytest.mark.parametrize(
    ("value", "why"),
    [
        ({"version": 3}, "format version 3"),
        ("s3://bucket/key", "damaged"),
        ({**SAMPLE, "counts": None}, "damaged"),
        ({**SAMPLE, "failed_bitmap": "AAAA"}, "damaged"),
    ],
)
def test_an_unreadable_report_says_why(value, why):
    with pytest.raises(UnreadableReport, match=why):
        decode(value)


def test_progress_over_an_input_of_unknown_length_gives_no_share_and_no_time_left(rig):
    reporter = rig.start(None)
    rig.extent.reach(40)
    rig.now += 10
    rig.record([rig.outcome(index) for index in range(30)])
    reporter.tick()
    assert rig.log[-1].text == "fetch: 30/40 done (so far), 0 failed, 0 skipped, 4 running, 3/s"
    assert (rig.report.total, rig.report.is_total_known, len(rig.report.map.success)) == (40, False, 40)


def test_an_adaptive_width_is_kept_over_time_and_added_up_over_shares(rig):
    width = 4
    reporter = rig.start(10, width=lambda: width, batch_size=5)
    for index, (seconds, width) in enumerate([(10, 20), (50, 50)]):  # noqa: B007
        rig.now += seconds
        rig.record([rig.outcome(index)])
    reporter.close("success")
    report = rig.report
    assert (report.batch_size, report.timeline.step) == (5, 1)
    assert report.timeline.width == [4] * 10 + [20] * 50 + [50]
    assert add_up([report, report], "success").timeline.width == [8] * 10 + [40] * 50 + [100]


def test_the_storing_of_results_shows_while_it_lasts(rig):
    reporter = rig.start(1, storing=lambda: "storing results, with 1 item to go")
    rig.now = 10
    reporter.tick()
    assert rig.log[-1].text.endswith(", storing results, with 1 item to go") and rig.report.storing
    reporter.close("success")
    assert rig.report.storing is None
