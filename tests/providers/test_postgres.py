from contextlib import closing

import pytest
from airflow.providers.postgres.hooks import postgres
from airflow.providers.postgres.hooks.postgres import PostgresHook

from taskiter_runner.items.hooks import sql
from tests.runner.items.hooks.steps import as_items

pytestmark = pytest.mark.needs("initdb")


@pytest.fixture(autouse=True, params=["psycopg", "psycopg2"])
def driver(request, monkeypatch, database):
    monkeypatch.setattr(postgres, "USE_PSYCOPG3", request.param == "psycopg")
    database("DROP TABLE IF EXISTS t; CREATE TABLE t (x int)")


def value_of(query, **arguments):
    return lambda: PostgresHook("dwh", **arguments).get_first(query)[0]


backend = value_of("SELECT pg_backend_pid()")


def after(*items):
    """Return the last one's result, having checked that one connection has served them all."""
    first, *results, last = as_items(backend, *items, backend)
    assert first == last, results
    return results[-1]


def test_a_transaction_that_is_left_open_or_aborted_is_rolled_back():
    def careless():
        PostgresHook("dwh").get_conn().cursor().execute("INSERT INTO t VALUES (1)")

    assert after(careless, value_of("SELECT 1 / 0"), value_of("SELECT count(*) FROM t")) == 0


def test_a_with_block_commits_unless_it_raises():
    def insert(number):
        with PostgresHook("dwh").get_conn() as connection, connection.cursor() as cursor:
            cursor.execute("INSERT INTO t VALUES (%s)", [number])
            assert number == 1

    def caught():
        with pytest.raises(AssertionError):
            insert(2)

    *_, found = as_items(lambda: insert(1), caught, value_of("SELECT array_agg(x) FROM t"))
    assert found == [1]


def test_settings_temporary_tables_locks_and_autocommit_are_not_passed_on():
    def setting():
        statements = ["SET TIME ZONE 7", "CREATE TEMP TABLE t AS SELECT 1", "SELECT pg_advisory_lock(1)"]
        PostgresHook("dwh").run(statements, autocommit=True)

    def looking():
        with closing(PostgresHook("dwh").get_conn()) as connection, connection.cursor() as cursor:
            locks = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"
            cursor.execute(f"SELECT current_setting('timezone'), (SELECT count(*) FROM t), ({locks})")
            return connection.autocommit, *cursor.fetchone()

    assert after(setting, looking) == looking()


def test_statements_that_the_driver_prepares_work_in_item_after_item():
    def item():
        PostgresHook("dwh").insert_rows("t", [(number,) for number in range(10)])

    assert after(*[item] * 8, value_of("SELECT count(*) FROM t")) == 80


def test_the_database_that_an_item_sets_on_its_hook_is_its_own():
    def elsewhere():
        (hook := PostgresHook("dwh")).database = "template1"
        return hook.get_first("SELECT current_database()")[0]

    here = value_of("SELECT current_database()")
    assert as_items(here, elsewhere, here, elsewhere) == ["postgres", "template1"] * 2


def test_what_a_subclass_does_to_a_new_connection_holds_for_each_item():
    class Named(PostgresHook):
        def get_conn(self):
            (connection := super().get_conn()).cursor().execute("SET application_name = mine")
            connection.commit()
            return connection

    first, second = as_items(
        *[lambda: Named("dwh").get_first("SELECT pg_backend_pid(), current_setting('application_name')")] * 2
    )
    assert first == second and second[1] == "mine"


def test_a_connection_that_the_server_has_ended_is_replaced(database, monkeypatch):
    monkeypatch.setattr(sql, "IDLE_SECONDS", 0)

    def end():
        database(f"SELECT pg_terminate_backend({backend()}, 60000)")

    first, _, second = as_items(backend, end, backend)
    assert isinstance(second, int) and second != first
