import pytest

DAGS = "dags/fast_path.py"

EXPECTED = {
    "plain": "[[(0, None), (3, (3, [3], 'default'))], [ItemFailure(index=2",
    "named": "(3, [3, 3, 3, 0, True, ",
    "everything": "'templates_dict', 'ti', ",
    "current": "3, {'x': 3, 'shared': []}, 3])",
    "awaited": "(3, [3, 3, True])",
    "mapping": "multiple_outputs needs a dict, and the result is a list')], [1, 2, 3]]",
    "asset": "[[(0, Asset(name='returned'",
    "decorated": "(3, ['wrapped', 3])",
}


@pytest.mark.parametrize("case", EXPECTED)
def test_the_fast_path_gives_what_the_general_one_does(runs, case):
    run = runs("both_paths")
    results = run.xcom("results")
    assert results[f"fast_{case}"] == results[f"general_{case}"]
    assert EXPECTED[case] in results[f"fast_{case}"]
    assert ["Done. Returned value" in run.log(f"{side}_{case}") for side in ("fast", "general")] == [False, True]


def test_a_subclassed_decorator_has_its_execute_called(runs):
    assert runs("both_paths").xcom("results")["shouting"].startswith("[[(0, 'A')]")
