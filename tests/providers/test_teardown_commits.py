import pytest

from taskiter_conformance.stack import in_dag_file

pytestmark = pytest.mark.needs("initdb")


@pytest.fixture(scope="module")
def dags(database, dags):
    database("CREATE TABLE loaded (task text, n int, one int)")
    return dags


if in_dag_file():
    # A connection that commits in its teardown, and one item whose statement fails in the first try.

    from contextlib import closing

    import psycopg
    import psycopg2
    from airflow.sdk import DAG, BaseHook, task

    from taskiter_runner import ItemPolicy, resource

    def connection():
        to = BaseHook.get_connection("dwh")
        with psycopg.connect(host=to.host, port=to.port, user=to.login, password=to.password, dbname=to.schema) as db:
            yield db

    def connection_in_c():
        to = BaseHook.get_connection("dwh")
        db = psycopg2.connect(host=to.host, port=to.port, user=to.login, password=to.password, dbname=to.schema)
        with closing(db), db:
            yield db

    def insert(n, db, bad, then, ti):
        values = [ti.task_id, n, int((n, ti.try_number) != (bad, 1))]
        try:
            db.cursor().execute("INSERT INTO loaded VALUES (%s, %s, 1 / %s)", values)
        except (psycopg.DataError, psycopg2.DataError):
            if then == "raise":
                raise
            db.rollback()
            insert(n, db, None, then, ti)

    with DAG("teardown_commits"):
        for name, per, bad, then in [
            ("first", "thread", 0, "raise"),
            ("middle", "thread", 2, "raise"),
            ("recovers", "thread", 2, "rollback"),
            ("recovers_in_c", "thread", 2, "rollback"),
            ("shared_first", "task", 0, "raise"),
        ]:
            policy = ItemPolicy(tolerated_failures=4)
            load = task(insert, task_id=name, retries=1, task_concurrency=1, item_policy=policy)
            db = resource(per=per)(connection_in_c if name.endswith("in_c") else connection)
            load.partial(db=db(), bad=bad, then=then).iterate(n=range(4))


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
