"""How reports are judged against Airflow's states, on a REST API that the test makes up."""

import pytest

from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.report.format import Counts
from taskiter_runner.report.rest import RestError
from taskiter_runner.storage.basis import Basis, upstream_name


@pytest.fixture
def failed(rig):
    return rig.finish(10, [*map(rig.outcome, range(6)), rig.failure(6, ValueError())])


@pytest.mark.parametrize(("state", "try_number"), [(None, 1), ("queued", 2), ("running", 2), ("up_for_retry", 2)])
def test_an_earlier_tries_report_is_not_shown(server, failed, state, try_number):
    server.add("t", state, failed, id="another", try_number=try_number)
    assert server.overview("t").report is None


@pytest.mark.parametrize(("place", "try_number"), [("xcomEntries", 1), ("state-store", 2)])
def test_a_task_waiting_for_its_retry_shows_the_try_that_failed(server, failed, place, try_number):
    server.add("t", "up_for_retry", failed, place=place, id="another", try_number=try_number)
    overview = server.overview("t")
    assert (overview.report, overview.finished) == (failed, False)
    assert overview.notes[0].startswith("Try 1 failed and Airflow will retry it")
    server.instances["t", -1]["try_number"] += 1
    assert server.overview("t").report is None


def test_what_a_clear_reruns_depends_on_the_ending_and_on_airflow(server, rig, failed):
    server.add("t", "failed", failed)
    assert server.overview("t").on_clear.startswith("A clear runs at least the 1 failed and 3 unfinished items")
    server.version = "3.4.0"
    assert server.overview("t").on_clear.endswith("without it, all 10 items run again.")
    server.add("t", "success", rig.finish(2, [rig.outcome(0), rig.failure(1, ValueError())], "success"))
    assert server.overview("t").on_clear == "A clear runs all 2 items again."


def test_a_report_left_running_by_a_dead_process_is_not_shown_as_running(server, failed):
    failed.state, failed.counts.running = "running", 3
    server.add("t", "running", failed)
    assert "its worker may be lost" in server.overview("t").notes[0]
    server.add("t", "failed", failed)
    overview = server.overview("t")
    assert (overview.report.state, overview.report.counts.running, overview.finished) == ("stopped", 0, True)
    assert "without a final report" in overview.notes[0]


@pytest.mark.parametrize("task_id", ["t", "t__shares"])
def test_shares_add_up_to_the_report_of_one_task(server, rig, task_id):
    outcomes = [
        rig.failure(n, ValueError(f"row {n}"), seconds=n) if n % 97 == 3 else rig.outcome(n, seconds=n)
        for n in range(2503)
    ]
    whole = rig.finish(2503, outcomes)
    server.add("t", "upstream_failed")
    for number, window in enumerate([range(834), range(834, 1669), range(1669, 2503)]):
        server.add("t__shares", "failed", rig.finish(2503, outcomes[window.start : window.stop], window=window), number)
    overview = server.overview(task_id)
    for field in ("state", "size", "counts", "map", "latency", "slowest", "causes", "failures"):
        assert getattr(overview.report, field) == getattr(whole, field), field
    assert list(overview.report.failed_indexes()) == list(range(3, 2503, 97))
    assert sum(overview.report.timeline.ended) == 2503
    assert [share.items for share in overview.shares] == [834, 835, 834]
    assert (
        "failed instances of t__shares, with downstream tasks, runs at least the 26 failed items" in overview.on_clear
    )


def test_the_items_of_a_share_that_has_not_reported_are_unfinished(server, rig):
    server.add("t", None)
    server.add("t__shares", "success", rig.finish(10, map(rig.outcome, range(5)), "success", range(5)), 0)
    server.add("t__shares", "queued", rig.finish(10, map(rig.outcome, range(5, 10)), window=range(5, 10)), 1, id="new")
    overview = server.overview("t")
    assert (overview.report.state, overview.report.counts.done, overview.report.size) == ("running", 5, 10)
    assert not overview.finished


def test_a_clear_of_failed_shares_leaves_tolerated_failures_alone(server, rig):
    outcomes = [rig.failure(0, ValueError()), *map(rig.outcome, range(1, 5))]
    server.version = "3.4.0"
    server.add("t", "failed")
    server.add("t__shares", "success", rig.finish(10, outcomes, "success", range(5)), 0)
    server.add("t__shares", "failed", None, 1)
    assert "runs at least the 5 unfinished items" in server.overview("t").on_clear
    assert "all 5 items run again" in server.overview("t").on_clear


def test_a_missing_task_is_named(server):
    with pytest.raises(RestError, match="no task instance nope in run r of d"):
        server.overview("nope")


def test_a_task_that_was_marked_as_a_success_has_no_tolerated_failures(server, failed):
    server.add("t", "success", failed)
    overview = server.overview("t")
    assert (overview.status, overview.are_failures_tolerated) == ("success", False)
    assert overview.notes == ["Try 1 did not succeed by itself: it was marked as a success."]


def run_share(server, rig, number, state, try_number, minute, ran, kept=(), failed=(), **fields):
    """Run one of the shares of 10 items each. Its items are given by their positions in it."""
    window, rig.try_number, rig.now = range(10 * number, 10 * number + 10), try_number, 60.0 * minute
    outcomes = [rig.outcome(window[at], kept=at in kept) for at in (*ran, *kept)]
    outcomes += [rig.failure(window[at], ValueError()) for at in failed]
    rig.finish(40, outcomes, "success" if state == "success" else "failed", window)
    server.add_try(rig, "t__shares", state, try_number, minute, number, **fields)


def test_a_try_that_is_cut_off_without_a_failure_keeps_its_last_figures(server, rig):
    reporter = rig.start(1000)
    for rig.now, indexes in ((1, range(100)), (5, range(100, 498))):
        rig.record(list(map(rig.outcome, indexes)))
        reporter.tick()
    server.add_try(rig, "t", "failed", 1, 0)
    server.add_try(rig, "t", "queued", 2, 5)
    overview = server.overview("t", 1)
    assert (overview.status, overview.report.counts.success, overview.report.counts.running) == ("stopped", 498, 0)
    assert "more may have ended" in overview.notes[1]


def test_after_a_rerun_the_shares_that_it_left_alone_count_as_kept_and_the_try_before_is_whole(server, rig):
    for number in range(4):
        run_share(server, rig, number, "success", 1, 0, range(10))
    run_share(server, rig, 0, "success", 2, 10, [0, 1], kept=range(2, 10))
    run_share(server, rig, 2, "success", 2, 10, [0], kept=range(1, 10))
    report = server.overview("t").report
    assert (report.counts, sum(report.map.kept), sum(report.latency)) == (Counts(success=3, kept=37), 37, 3)
    assert (report.seconds, report.concurrency) == (1, 8)
    first = server.overview("t", 1)
    assert (first.status, first.report.counts) == ("success", Counts(success=40))
    assert [(share.done, share.seconds) for share in first.shares] == [(10, 1)] * 4

    run_share(server, rig, 1, "success", 2, 20, [0], kept=range(1, 10))
    assert server.overview("t").report.counts == Counts(success=1, kept=39)


def test_an_earlier_try_in_which_a_share_failed_without_a_report_is_failed(server, rig):
    for number in range(3):
        run_share(server, rig, number, "success", 1, 0, range(9), failed=[9])
    server.add_try(rig, "t__shares", "failed", 1, 0, 3)
    for number in range(4):
        run_share(server, rig, number, "success", 2, 10, range(10))
    overview = server.overview("t", 1)
    assert (overview.status, overview.are_failures_tolerated, overview.on_clear) == ("failed", False, None)
    assert [share.task_state for share in overview.shares] == ["success"] * 3 + ["failed"]


def test_too_many_failures_in_the_sum_call_for_a_rerun_and_that_try_stays_failed(server, rig):
    for number in range(4):
        run_share(server, rig, number, "success", 1, 0, range(9), failed=[9])
    server.add_try(rig, "t", "failed", 1, 3)
    overview = server.overview("t")
    assert overview.on_clear.startswith("To run only the failed items, rerun them. A clear of t__shares")
    assert overview.shares_to_clear == []
    for number in range(4):
        run_share(server, rig, number, "success", 2, 10, [9], kept=range(9))
    server.add_try(rig, "t", "success", 2, 13)
    overview = server.overview("t", 1)
    assert (overview.status, overview.are_failures_tolerated) == ("failed", False)
    assert "together they were not accepted" in overview.notes[1]


@pytest.mark.parametrize("state", ["up_for_retry", "scheduled", "running"])
def test_the_sum_holds_until_the_retry_of_a_share_has_reported_but_not_after_a_clear(server, rig, state):
    for number in range(3):
        run_share(server, rig, number, "success", 1, 0, range(10))
    run_share(server, rig, 3, "failed", 1, 0, range(9), failed=[9], max_tries=1)
    del server.stored["t__shares", 3, "xcomEntries", "taskiter.report"]
    server.add("t__shares", state, None, 3, try_number=2, id="new", max_tries=1)
    assert server.overview("t").report.counts.done == 40
    server.add("t__shares", "scheduled", None, 3, try_number=2, id="new", max_tries=2)
    assert server.overview("t").report.counts.done == 30


def test_a_clear_is_said_to_run_everything_once_an_upstream_task_has_run_again(server, rig, failed):
    server.add_try(rig, "t", "failed", 1, 5)
    server.add_records("t", failed, OutcomeBlock([]), basis=Basis(upstreams={upstream_name("extract"): "digest"}))
    server.add_try(rig, "extract", "success", 1, 0)
    server.add_try(rig, "unrelated", "success", 1, 10)
    assert server.overview("t").on_clear.startswith("A clear runs at least the 1 failed and 3 unfinished items.")
    server.add_try(rig, "extract", "success", 2, 10)
    assert server.overview("t").on_clear.startswith("A clear runs all 10 items, as extract upstream has run again")
