import pytest

DAGS = ["dags/combined.py", "dags/logbook.py"]

NAMES = ["a", "flaky", "refused", "b", "broken", "c", "dear", "d", "unpriced"]
ERRORS = {
    "dear": "BadCost: ItemPolicy.cost returned -99, but must return a number, 0 or more",
    "unpriced": "BadCost: ItemPolicy.cost raised ZeroDivisionError: division by zero",
}


@pytest.mark.parametrize("kind", ["sync", "async", "deferring", "process", "spread"])
def test_sources_resources_batches_keys_and_limits_go_together_over_two_tries(runs, book, kind):
    run, task, names = runs("everything"), kind, ["new", *NAMES[::-1]]
    if kind == "spread":
        task, names = "spread__shares", [name for name in NAMES if name != "broken"]
    assert run.xcom("seen")[kind] == [[name, ERRORS.get(name, name.upper())] for name in names]
    calls = {name: len(book(run, task, name)) for name in names}
    assert calls == {name: 0 if name in ERRORS else {"flaky": 2, "refused": 3}.get(name, 1) for name in names}
    opened, closed, used = (
        sorted(each.value for each in book(run, task, *of)) for of in (["opened"], ["closed"], names)
    )
    assert opened == closed
    assert set(used) <= set(opened)
