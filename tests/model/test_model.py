"""The quick, fixed set. ``python -m tests.model`` plays as many more as you like, and replays what fails here."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings

from .histories import END, Clear, Dag, Edit, History, Kill, Mark, Rerun, Step, Writes, histories, numbered
from .play import play, stage

FAILS = Step(fails="b")

KNOWN = {
    "a_cleared_run_loads_every_row_again": (Dag(ancestors=1, retries=0), FAILS, Step(actions=(Clear("run"),))),
    "an_item_that_moves_keeps_off_a_siblings_job": (Dag("source", jobs=True), FAILS, Step(edits=(Edit("prepend"),))),
    "an_outbox_keeps_its_finished_items": (Dag("outbox", keyed=True), FAILS),
    "a_queue_keeps_its_failed_items": (Dag("queue", keyed=True), FAILS),
    "a_failed_commit_loses_no_row": (Dag(resource="task"), Step(breaks="teardown")),
    "a_commit_skipped_by_a_kill_loses_no_row": (Dag(resource="task"), Step(slow="c", kill=Kill(hard=True, at="c"))),
    "another_function_runs_every_item": (Dag(), FAILS, Step(edits=(Edit("function"),))),
    "a_rerun_keeps_a_batchs_push": (Dag(batch=3, pushes=True), Step(), Step(actions=(Rerun(0),))),
    "a_rerun_does_not_double_a_batchs_push": (Dag(batch=3, pushes=True), Step(), Step(actions=(Rerun(1),))),
    "a_clear_overrules_a_rerun": (Dag(), Step(), Step(actions=(Rerun(0), Clear("run")))),
    "an_abandoned_rerun_counts_for_nothing": (Dag(), Step(), Step(actions=(Rerun(0, "killed"), Clear()))),
    "a_rerun_survives_a_lost_reply": (Dag(), Step(), Step(actions=(Rerun(0, "reply"),))),
    "a_late_account_hides_no_failure": (Dag(tolerated=1), Step(fails="c", slow="b", writes=(Writes("SetXCom"),))),
    "a_late_checkpoint_does_not_outlive_a_clear": (
        Dag(),
        Step(slow="c", writes=(Writes("SetTaskStateStore", count=2),)),
        Step(actions=(Clear(),)),
    ),
    "an_earlier_trys_result_does_not_come_back": (
        Dag(),
        Step(writes=(Writes("SetXCom", count=9, tries_later=1),)),
        Step(actions=(Clear(),)),
    ),
    "a_late_delete_does_not_empty_the_result": (
        Dag(),
        Step(),
        Step(actions=(Clear(),), writes=(Writes("DeleteXCom", count=9),)),
    ),
    "a_failed_items_password_is_not_stored": (Dag(secrets=True), FAILS),
    "a_rerun_of_an_upstreams_item_repeats_nothing": (
        Dag("iterated", retries=0),
        FAILS,
        Step(actions=(Rerun(0, upstream=True),)),
    ),
    "a_failed_lookup_replaces_no_success": (Dag(templates=True, retries=2), FAILS, Step(breaks="lookup")),
    "a_chosen_item_whose_row_was_lost_starts_a_new_job": (
        Dag(retries=0, jobs=True),
        Step(fails="c", writes=(Writes(fate="unanswered", first=6, count=END),)),
        Step(actions=(Rerun(),)),
    ),
    "a_chosen_item_with_a_new_input_finds_its_job_in_a_retry": (
        Dag(jobs=True),
        Step(),
        Step(edits=(Edit("change", at=1),), actions=(Rerun(1),), fails="b"),
    ),
    "a_rerun_that_may_be_a_plain_clear_does_not_empty_an_outboxs_result": (
        Dag("outbox", keyed=True, ancestors=1),
        Step(),
        Step(actions=(Clear("ancestor"), Rerun(0)), kill=Kill()),
    ),
    "a_rerun_whose_first_write_fails_does_not_empty_an_outboxs_result": (
        Dag("outbox", keyed=True, ancestors=1),
        Step(),
        Step(actions=(Clear("ancestor"), Rerun(0)), writes=(Writes(fate="unanswered"),)),
    ),
    "an_item_that_is_given_again_after_a_clear_is_owed_again": (
        Dag("queue", keyed=True, retries=0, templates=True),
        Step(breaks="lookup"),
        Step(actions=(Clear(),), kill=Kill(at="c")),
        Step(actions=(Rerun(),)),
    ),
    "a_rerun_does_not_revive_a_request_that_a_plain_clear_has_overruled": (
        Dag(retries=0),
        Step(),
        Step(actions=(Rerun(2, scheduler_lags=True), Clear()), kill=Kill()),
        Step(actions=(Rerun(2),)),
    ),
    "a_rerun_of_failures_resumes_a_share_that_was_marked_a_success": (
        Dag(shares=2),
        Step(fails="c"),
        Step(actions=(Mark(), Rerun(1)), impatient=True),
        Step(actions=(Rerun(),)),
    ),
    "a_changed_item_that_is_cut_off_does_not_keep_its_old_result": (
        Dag("source", keyed=True, retries=2),
        FAILS,
        Step(edits=(Edit("change", at=0),), kill=Kill(at="a")),
        Step(edits=(Edit("remove", at=0),)),
    ),
    "an_overruled_rerun_drops_no_item_of_an_outbox": (
        Dag("outbox", keyed=True, retries=0),
        FAILS,
        Step(actions=(Rerun(0), Clear())),
    ),
    "a_rerun_sees_that_a_listing_is_shorter": (
        Dag("source", items=6),
        Step(),
        Step(edits=(Edit("remove", at=3),), actions=(Rerun(5),)),
    ),
    "a_rerun_runs_a_failed_item_that_has_left_the_listing": (
        Dag("source", items=6, tolerated=2),
        Step(fails="c"),
        Step(edits=(Edit("remove", at=2),), actions=(Rerun(),)),
    ),
    "a_lost_slot_brings_back_no_item_that_a_clear_drops": (
        Dag("outbox", ancestors=1),
        Step(writes=(Writes(first=1, tries_later=1),)),
        Step(actions=(Clear("ancestor"), Rerun(0))),
    ),
}


@pytest.fixture(scope="module", autouse=True)
def _stage():
    with stage():
        yield


@pytest.mark.parametrize("name", KNOWN)
def test_known_history_ends_as_the_reference_allows(name):
    dag, *steps = KNOWN[name]
    play(History(dag, tuple(steps)))


@pytest.mark.parametrize("first", range(0, 80, 20))
def test_numbered_histories_end_as_the_reference_allows(first):
    for seed in range(first, first + 20):
        play(numbered(seed))


# Hypothesis would shrink for minutes, and give up on a failure that depends on the threads. --replay takes seconds.
@settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
@given(histories())
def test_any_history_ends_as_the_reference_allows(history):
    play(history)
