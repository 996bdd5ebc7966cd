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
