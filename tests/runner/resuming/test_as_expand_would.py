DAGS = ["dags/diary.py", "dags/as_expand_would.py"]


def test_a_callable_counts_by_its_name_and_data(run, values):
    assert values(run, "partial") == values(run, "of_resource") == ["bz2 2", "bz2 2"]
    assert "the argument 'opener' changed" in run.log("partial", 2)
    assert values(run, "unchanged") == ["gzip 1", "gzip 1", "gzip 2"]


def test_shares_with_different_arguments_are_not_joined(run):
    assert run.states["work"] == "failed"
    assert "different values of the argument 'opener'. Clear work__shares[0] with downstream" in run.log("work")
    assert "the argument 'beside' can't be fingerprinted" in run.log("opaque__shares[0]")
    assert run.clear("work__shares[0]", include_downstream=True).wait().states["work"] == "success"


def test_fail_fast_and_batches(run, diary, values):
    assert run.states == {"call": "failed", "score": "success", "insert": "success"}
    assert 500 <= len(diary("calls")) < 510
    assert values(run, "score") == [{"n": 1, "score": 10}, {"n": 2, "score": 20}]


def test_a_teardown_runs_if_any_item_of_its_setup_succeeded(run, diary, values):
    assert (run.xcom("after_some"), run.xcom("after_shares")) == (["a", "A"], ["a", "c", "A", "C"])
    assert [run.states[name] for name in ("after_none", "after_skips")] == ["failed", "skipped"]
    assert values(run, "each") == ["a"]
    assert "nothing of its setup succeeded" in run.log("after_none") and not diary("alarm")


def test_multiple_outputs_may_have_any_number_of_keys(run, command):
    assert run.xcom("read_count_words") == run.xcom("read_in_shares") == [[149], [1, 1, 1], 7, None]
    assert run.requests("count_words").total() < 50
    command("rerun", run, "count_words", "--index", "0")
    assert run.wait().xcom("read_count_words") == [[149], [2, 1, 1], 7, None]
