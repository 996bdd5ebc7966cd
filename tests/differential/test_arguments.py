import pytest

DAGS = ["dags/both_ways.py", "dags/arguments.py"]
WAYS = ("sync", "async", "process")


@pytest.fixture(scope="module")
def dags(dags, users):
    return dags


def test_each_item_has_its_own_objects_arrays_and_hooks(runs):
    expanded = runs("changed_arguments_expand").xcom("results")["sync"]
    assert expanded == repr([[[1], 1.0, "POST!", "user 1"], [[2], 2.0, "POST!", "user 2"]])
    assert runs("changed_arguments_iterate").xcom("results") == dict.fromkeys(WAYS, expanded)


def test_a_large_list_that_is_changed_and_changed_back_fails_the_task(run):
    assert {each["state"] for each in run.instances.values()} == {"failed"}
    for way in WAYS:
        assert f"an item of {way} tried to change the argument 'given'" in run.log(way)


def test_a_sources_values_are_as_they_were_when_yielded(run):
    assert run.xcom("results") == dict.fromkeys(WAYS, repr([[["a"], "1", ["1"], 1], [["b", "b"], "2", ["2"], 2]]))
