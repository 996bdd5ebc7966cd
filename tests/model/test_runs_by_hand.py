"""One history of Dag runs for each rule of incremental tasks, with exactly what has to run."""

import pytest

pytest.register_assert_rewrite("tests.model.runs")

from taskiter_runner.storage import claims  # noqa: E402

from .histories import Kill, Step, Writes  # noqa: E402
from .play import stage  # noqa: E402
from .runs import KINDS, Nights  # noqa: E402
from .server import HAS_ATTEMPTS  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def _stage():
    with stage():
        yield


def after_one_run(kind="list"):
    nights = Nights(kind, a=0, b=0, c=0, d=0)
    assert nights.run().ran == "abcd"
    return nights


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "batches"])
def test_only_what_has_changed_runs_and_the_result_outlives_the_earlier_run(kind):
    nights = after_one_run(kind)
    nights.listing = {"e": 0, "c": 0, "b": 1, "a": 0}
    ended = nights.run()
    assert (ended.ran, ended.removed, sorted(ended.fresh)) == ("be", ["d"], ["b", "e"])
    del nights.runs["run1"]
    assert (nights.run().ran, nights.ended.removed, nights.ended.fresh) == ("", [], {})


def test_the_report_tells_what_ran_what_was_unchanged_and_what_was_removed():
    nights = after_one_run()
    assert "no earlier run" in nights.report("run1")["not_kept"]
    nights.listing = {"a": 0, "b": 1, "c": 0}
    nights.run()
    report = nights.report("run2")
    assert (report["counts"]["success"], report["counts"]["unchanged"], report["removed"]) == (1, 2, 1)
    assert (report["earlier_run"], report.get("not_kept")) == ("run1", None)


@pytest.mark.parametrize(("edit", "reason"), [({"literal": 1}, "'literals'"), ({"revision": 2}, "the revision")])
def test_when_everything_runs_the_report_says_why(edit, reason):
    (nights := after_one_run()).edit(**edit)
    assert nights.run().ran == "abcd"
    assert reason in nights.report("run2")["not_kept"]


def test_a_batch_that_has_pushed_runs_again_as_a_whole():
    nights = after_one_run("batches")
    nights.listing["d"] = 1
    assert (nights.run().ran, nights.run().ran) == ("cd", "")


def test_a_changed_last_step_does_not_redo_the_step_before():
    (nights := after_one_run("group")).edit(last_literal=1)
    assert (nights.run().ran, nights.ended.first_steps) == ("abcd", [])
    nights.edit(literal=1)
    assert (nights.run().ran, len(nights.ended.first_steps)) == ("abcd", 4)


def test_a_failed_item_of_a_group_goes_on_from_its_step_in_the_next_run():
    nights = Nights("group", a=0, b=0)
    nights.run(Step(fails="b"))
    assert (nights.run().ran, nights.ended.first_steps) == ("b", [])


def test_another_number_of_shares_costs_nothing():
    nights = after_one_run("spread")
    for across in (3, 1, 6):
        nights.edit(across=across)
        assert (nights.run().ran, nights.ended.removed) == ("", [])
    nights.edit(kind="list")
    assert nights.run().ran == ""


@pytest.mark.parametrize("kind", ["list", "spread"])
def test_only_the_failed_item_runs_after_a_first_run_that_failed(kind):
    nights = Nights(kind, a=0, b=0, c=0, d=0)
    assert nights.run(Step(fails="b")).state == "failed"
    assert (nights.run().ran, sorted(nights.ended.fresh)) == ("b", ["a", "b", "c", "d"])


@pytest.mark.parametrize("step", [Step(), Step(fails="b"), Step(kill=Kill(at="b")), Step(kill=Kill(hard=True, at="b"))])
def test_a_value_that_goes_back_runs_again_however_the_run_between_has_ended(step):
    nights = after_one_run()
    nights.listing["b"] = 1
    nights.run(step)
    nights.listing["b"] = 0
    assert nights.run().ran == "b"


@pytest.mark.parametrize("has_own_outcome", [False, True])
def test_so_it_does_between_the_tries_of_one_run(has_own_outcome):
    (nights := after_one_run("source")).edit(retries=2)
    if has_own_outcome:
        nights.listing |= {"a": 2, "d": 1}
        nights.run(Step(fails="d"), run_id="run")
    version = nights.listing["a"]
    nights.listing["a"] = 1
    nights.run(Step(kill=Kill(hard=True, at="a")), run_id="run")
    nights.listing["a"] = version
    assert nights.run(run_id="run").ran == ("ad" if has_own_outcome else "a")


def test_a_reader_that_has_failed_misses_nothing():
    nights = after_one_run()
    nights.listing = {"a": 1, "b": 0}
    nights.run(reads=False)
    nights.listing = {"a": 1, "b": 1, "d": 0}
    assert (nights.run().ran, sorted(nights.ended.fresh), nights.ended.removed) == ("bd", ["a", "b", "d"], ["c"])
    assert (nights.run().fresh, nights.ended.removed) == ({}, [])


def test_a_source_that_fails_halfway_removes_and_forgets_nothing():
    (nights := after_one_run("source")).edit(retries=1)
    nights.listing = {"a": 1, "b": 0, "c": 0}
    for _ in range(2):
        nights.run(Step(breaks="source"), run_id="broken")
    assert (nights.ended.state, nights.ended.removed) == ("failed", [])
    assert (nights.run().ran, nights.ended.removed, list(nights.ended.fresh)) == ("", ["d"], ["a"])


def test_a_run_with_another_argument_that_fails_before_its_first_item_costs_nothing():
    nights = Nights("source", a=0)
    nights.run()
    nights.edit(literal=1)
    assert nights.run(Step(breaks="source")).state == "failed"
    nights.edit(literal=0)
    assert nights.run().ran == ""


@pytest.mark.parametrize("kind", ["list", "source", "spread"])
def test_a_trial_runs_the_first_items_and_removes_and_forgets_nothing(kind):
    (nights := after_one_run(kind)).edit(max_items=2)
    nights.listing = {"a": 0, "b": 1, "c": 0}
    assert (nights.run().ran, len(nights.ended.values), nights.ended.removed) == ("b", 2, [])
    nights.edit(max_items=None)
    assert (nights.run().ran, nights.ended.removed) == ("", ["d"])


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_input_removes_everything_and_succeeds(kind):
    nights = after_one_run(kind)
    nights.listing = {}
    assert (nights.run().state, nights.ended.removed, nights.outside) == ("success", ["a", "b", "c", "d"], {})


@pytest.mark.parametrize("kind", ["list", "spread"])
def test_if_the_latest_run_is_gone_all_items_run_and_reading_the_removed_raises_once(kind):
    nights = after_one_run(kind)
    nights.run()
    del nights.runs["run2"], nights.listing["d"]
    assert nights.run().ran == "abc"
    assert "nobody knows what has left the input of work, as what the run run2 stored is gone" in str(
        nights.ended.removed
    )
    assert (nights.run().ran, nights.ended.removed) == ("", [])


def test_a_run_without_incremental_in_between_makes_every_item_run():
    (nights := after_one_run()).edit(incremental=False)
    nights.run()
    nights.edit(incremental=True)
    assert (nights.run().ran, nights.run().ran) == ("abcd", "")
    assert "not incremental in the run run2" in nights.report("run3")["not_kept"]


@pytest.mark.parametrize("keep_state", [True, False])
def test_a_clear_keeps_outcomes_and_reports_the_same(keep_state):
    nights = after_one_run()
    nights.listing = {"a": 1, "b": 0, "c": 0}
    nights.run()
    nights.clear("run2", keep_state=keep_state)
    ended = nights.run(run_id="run2")
    assert (ended.ran, list(ended.fresh), ended.removed) == ("a" * (HAS_ATTEMPTS and not keep_state), ["a"], ["d"])
    assert nights.run().ran == ""


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_first", [True, False])
def test_a_key_that_only_a_cleared_try_has_had_is_reported_as_removed(kind, is_first):
    nights = Nights(kind, a=0) if is_first else after_one_run(kind)
    nights.listing["e"] = 0
    nights.run(run_id="cleared")
    del nights.listing["e"]
    nights.clear("cleared", keep_state=False)
    assert (nights.run(run_id="cleared").removed, nights.run().removed) == (["e"], [])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stays", [True, False])
def test_so_is_one_that_only_a_killed_try_has_had(kind, stays):
    nights = after_one_run(kind)
    nights.edit(across=1)
    nights.listing["e"] = 0
    nights.run(Step(kill=Kill(hard=True, at="e")))
    if not stays:
        del nights.listing["e"]
    assert (nights.run().removed, nights.outside) == ([] if stays else ["e"], nights.expected)
    assert nights.run().removed == []


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("since", ["a run", "three runs", "a failed run", "a killed run"])
def test_an_old_runs_reader_is_not_told_to_remove_a_key_that_has_come_back(kind, since):
    nights = after_one_run(kind)
    nights.edit(across=1)
    nights.listing = {"a": 0, "b": 0}
    assert nights.run(reads=False).removed == ["c", "d"]
    nights.listing["c"] = 0
    step = {"a failed run": Step(fails="c"), "a killed run": Step(kill=Kill(hard=True, at="c"))}.get(since)
    for _ in range(3 if since == "three runs" else 1):
        nights.run(step)
    assert nights.read_again("run2").removed == ["d"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_key_that_a_reader_was_spared_is_reported_when_it_leaves_again(kind):
    nights = after_one_run(kind)
    nights.edit(across=1)
    del nights.listing["c"], nights.listing["d"]
    nights.run(reads=False)
    nights.listing["d"] = 0
    nights.run(Step(kill=Kill(hard=True, at="d")))
    assert nights.read_again("run2").removed == ["c"]
    nights.runs["run2"].state = "success"
    del nights.listing["d"]
    assert "d" in nights.run().removed


@pytest.mark.parametrize("step", [Step(fails="a"), Step(kill=Kill(hard=True, at="d"))])
def test_so_is_one_that_a_slower_run_had_and_has_dropped_in_its_retry(step):
    (nights := after_one_run()).edit(retries=1)

    def meanwhile():
        del nights.listing["d"]
        nights.run()

    nights.listing |= {"a": 1, "d": 1}
    nights.run(step, run_id="slow", overlapped=("d", meanwhile))
    del nights.listing["d"]
    nights.run(run_id="slow"), nights.run()
    assert nights.outside == nights.mirror == nights.expected


def test_a_killed_try_that_runs_everything_again_still_notes_its_new_keys():
    nights = Nights(**{f"a{number}": 0 for number in range(300)})
    nights.run()
    nights.edit(literal=1)
    nights.listing["z"] = 0
    nights.run(Step(kill=Kill(hard=True, at="z")))
    del nights.listing["z"]
    assert nights.run().removed == ["z"]


def test_it_raises_if_nobody_knows_what_the_later_run_has():
    nights = after_one_run()
    del nights.listing["d"]
    nights.run(), nights.run()
    del nights.runs["run3"]
    assert "may have come back there" in str(nights.read_again("run2").removed)


def test_a_cleared_old_run_starts_from_the_latest_and_becomes_it():
    nights = after_one_run()
    nights.listing["a"] = 1
    nights.run()
    nights.listing["a"] = 0
    nights.clear("run1")
    assert nights.run(run_id="run1").ran == "a"
    nights.listing["a"] = 1
    assert nights.run().ran == "a"


def test_a_rerun_forces_an_unchanged_item():
    (nights := after_one_run()).run()
    nights.rerun("run2", "--key", "c")
    assert (nights.run(run_id="run2").ran, list(nights.ended.fresh)) == ("c", ["c"])
    assert nights.report("run2")["counts"]["unchanged"] == 3
    assert nights.run().ran == ""


def test_runs_that_overlap_take_nothing_from_each_other():
    nights, inner = after_one_run(), []

    def meanwhile():
        nights.listing = {"a": 1, "b": 1, "c": 0, "d": 0}
        inner.append(nights.run().ran)

    nights.listing["a"] = 1
    assert (nights.run(overlapped=("a", meanwhile)).ran, inner) == ("a", ["ab"])
    assert nights.run().ran == "ab"


def test_a_retry_after_a_later_run_keeps_its_outcomes_and_removes_nothing():
    (nights := after_one_run()).edit(retries=1)
    nights.listing = old = {"a": 1, "b": 1, "c": 0, "d": 0}
    nights.run(Step(fails="b"), run_id="early")
    nights.listing = new = {**old, "a": 2, "e": 0}
    nights.run()
    nights.listing = old
    assert (nights.run(run_id="early").ran, nights.ended.removed) == ("b", [])
    nights.listing = new
    assert (nights.run().ran, nights.mirror) == ("ab", nights.expected)


def test_no_item_runs_unless_its_key_is_claimed():
    nights = after_one_run()
    nights.listing["a"] = 1
    ended = nights.run(Step(writes=(Writes("PutVariable", "lost", first=1),)))
    assert (ended.state, ended.ran) == ("failed", "")
    assert "must note in a variable what it runs" in str(ended.error)


def test_a_killed_try_that_has_claimed_too_many_keys_makes_every_item_run(monkeypatch):
    monkeypatch.setattr(claims, "MOST_TOUCHED", 1)
    nights = after_one_run()
    nights.listing |= {"a": 1, "b": 1}
    nights.run(Step(kill=Kill(hard=True, at="a")))
    assert nights.run().ran == "abcd"


def test_a_later_run_takes_the_requests_and_the_variables_of_the_third():
    nights = after_one_run()
    reads = [sum(n for kind, n in nights.run().requests.items() if kind.startswith("Get")) for _ in range(6)]
    assert len(set(reads[1:])) == 1
    assert len([key for key in nights.first.variables if key.startswith("taskiter.")]) == 2


@pytest.mark.skipif(HAS_ATTEMPTS, reason="On Airflow 3.4 each try has XComs of its own")
def test_the_collector_gets_past_a_late_summary_whose_object_is_gone():
    nights = after_one_run("spread")
    nights.clear("run1")
    nights.run(run_id="run1")
    server = nights.runs["run1"]
    server.of("work__shares")[0].xcoms["taskiter.share"] = '"s3://xcoms/run1/work__shares/of-the-first-try"'
    server.clear(server.of("work"), keep_state=True)
    assert nights.run(run_id="run1").values == list(nights.expected.values())
