import pytest

DAGS = "dags/teardown_commits.py"

pytestmark = pytest.mark.needs("initdb")


@pytest.fixture(scope="module")
def dags(database, dags):
    database("CREATE TABLE loaded (task text, n int, one int)")
    return dags


@pytest.mark.parametrize(
    ("task", "tries", "rows"),
    [
        ("first", 1, [1, 2, 3]),
        ("middle", 2, [0, 1, 2, 3]),
        ("recovers", 2, [0, 1, 2, 3]),
        ("recovers_in_c", 2, [0, 1, 2, 3]),
        ("shared_first", 2, [0, 1, 2, 3]),
    ],
)
def test_a_tolerated_item_that_aborts_the_transaction_costs_no_other_its_row(runs, database, task, tries, rows):
    run = runs("teardown_commits")
    assert (run.states[task], run.tries[task]) == ("success", tries)
    assert database(f"SELECT DISTINCT n FROM loaded WHERE task = '{task}' ORDER BY n") == [(n,) for n in rows]
    assert ("Commit in each item" in run.log(task, 1)) == (tries == 2)
