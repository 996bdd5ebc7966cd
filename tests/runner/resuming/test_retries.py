import pytest

DAGS = ["dags/diary.py", "dags/retries.py"]


def test_a_retry_runs_only_the_items_that_did_not_succeed_or_skip(run, values, diary, stored):
    assert sorted(diary("retry"))[5:] == ["2:fails", "2:fails twice", "3:fails twice"]
    assert values(run) == [1, 3, 2, 1]
    assert values(run, key="pushed") == [["fine", 1], ["fails twice", 3], ["skips", 1], ["fails", 2], ["fine", 1]]
    assert "4 outcomes stored by earlier tries" in run.log("work", 3)
    assert "code has changed" not in run.log("work")
    assert not stored(run)


@pytest.mark.parametrize("changed", ["partial", "params", "revision"])
def test_a_change_to_what_all_items_share_runs_them_all(runs, values, changed):
    assert values(runs("changes"), changed) == [2, 2, 2]


def test_a_changed_item_runs_again_alone(runs, values):
    assert values(runs("changes"), "item") == [2, 1, 2]


def test_an_item_whose_template_renders_differently_runs_again(runs, values):
    assert values(runs("changes"), "rendering") == [1, 2, 2]


def test_an_item_without_a_fingerprint_runs_again(runs, values):
    assert values(runs("changes"), "no_fingerprint") == [2, 1, 2]
    assert "can't be fingerprinted" in runs("changes").log("no_fingerprint")


def test_changed_code_and_options_keep_the_results_with_a_warning(runs, values):
    assert values(runs("changes"), "code") == [1, 1, -2]
    assert "ItemPolicy(revision=...)" in runs("changes").log("code", 2)
