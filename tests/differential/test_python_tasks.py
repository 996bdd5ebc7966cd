DAGS = ["dags/both_ways.py", "dags/python_tasks.py"]


def test_functions_get_the_same_arguments_and_give_the_same_results(same):
    assert same("functions").results == {
        "typed": "[(1, 'x', 'kg', Decimal('1'), datetime.date(2020, 1, 1), {1}), "
        "(2, 'x', 'kg', Decimal('2'), datetime.date(2020, 1, 2), {2})]",
        "awaited": "[(['k', 1], 0), (['l', 2], 1)]",
        "classic": "[(8, 'at 0'), (16, 'at 1')]",
        "greet": "['hi Ann!', 'bye all!']",
        "split": "[{'half': 2, 'own': -4}, {'half': 3, 'own': -6}]",
        "half": "[2, 3]",
        "pushed": "[-4, -6]",
    }


def test_results_flow_down_a_chain_and_are_pulled_by_index(same):
    assert same("chains").results == {
        "last": ["11+11!", "12+12!"],
        "all": [11, 12],
        "one": 12,
        "some": [12, "none"],
        "two tasks": [11, 12, "11+11!", "12+12!"],
        "one of two tasks": [11, "11+11!"],
        "awaited": 12,
        "no such key": [None],
        "no such key at an index": "none",
    }


def test_a_teardown_follows_a_failure_in_a_nested_group(same):
    seen = same("groups")
    assert seen.states == {"prepare": "success", "outer.inner.work": "failed", "clean": "success"}
    assert seen.notes == [["clean", 1], ["outer.inner.work", "outer.inner.work", ["prepare"]], ["prepare", 1]]
    assert seen.state == "failed"
