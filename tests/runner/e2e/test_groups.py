DAGS = ["dags/groups.py", "dags/helpers.py"]


def test_a_group_of_one_gives_one_item(run):
    assert run.xcom("shown") == {
        "plain": "[['a', 'b']]",
        "combined": "[2, (['a', 'b'], {'x': 'a'})]",
        "rows": "['a']",
        "spread": "[['a', 'b']]",
    }


def test_a_group_of_one_gives_one_result(run):
    assert run.xcom("read") == [[[1, 2]], [[1, 2]]]
    assert run.xcom("shown") == {"sums": "[3]"}
    assert run.xcom("group.shown[0]") == {"sibling": "[1, 2]"}


def test_a_skipped_instance_of_a_group_gives_nothing(run):
    assert run.states["group.sibling[0]"] == run.states["after"] == "skipped"
    assert run.xcom("count") == 0
