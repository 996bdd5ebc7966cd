"""What holds for every SQL hook. tests/providers has what is particular to PostgreSQL."""

import json
import sqlite3
from contextlib import closing

import pytest
from airflow.providers.sqlite.hooks.sqlite import SqliteHook

from tests.runner.items.hooks.steps import as_items


@pytest.fixture(autouse=True)
def opened(monkeypatch, tmp_path):
    """The connections that have been opened."""
    for name in ("one", "two"):
        with closing(sqlite3.connect(file := tmp_path / name)) as database:
            database.executescript(f"CREATE TABLE t (x); CREATE VIEW name AS SELECT '{name}'")
        monkeypatch.setenv(f"AIRFLOW_CONN_{name.upper()}", json.dumps({"conn_type": "sqlite", "host": str(file)}))
    opened, connect = [], sqlite3.connect
    monkeypatch.setattr(
        sqlite3, "connect", lambda *args, **kwargs: opened.append(made := connect(*args, **kwargs)) or made
    )
    return opened


def query(sql, conn_id="one"):
    return lambda: SqliteHook(conn_id).get_first(sql)


count = query("SELECT count(*) FROM t")


def test_each_database_gets_one_connection(opened):
    names = as_items(*(query("SELECT * FROM name", each) for each in ["one", "two"] * 3))
    assert names == [("one",), ("two",)] * 3
    assert len(opened) == 2


@pytest.mark.parametrize("end", ["close", "drop", "raise"])
def test_no_open_transaction_is_passed_on(opened, end):
    def careless():
        with closing(connection := SqliteHook("one").get_conn()) if end != "drop" else open(__file__):
            connection.execute("INSERT INTO t VALUES (1)")
            assert end != "raise"

    assert as_items(careless, count)[1] == (0,)
    assert len(opened) == 1


def test_two_connections_of_one_item_have_a_transaction_each():
    def item():
        writer, reader = SqliteHook("one").get_conn(), SqliteHook("one").get_conn()
        writer.execute("INSERT INTO t VALUES (1)")
        return reader.execute("SELECT count(*) FROM t").fetchone()

    assert as_items(count, item, item) == [(0,)] * 3


@pytest.mark.parametrize("getter", ["get_conn", "get_cursor"])
def test_a_connection_that_is_held_beyond_its_item_stays_with_its_holder(getter):
    held = []

    def holding():
        held.append(getattr(SqliteHook("one"), getter)())
        held[0].execute("INSERT INTO t VALUES (1)")

    assert as_items(holding, count, lambda: held[0].execute("SELECT count(*) FROM t").fetchone()) == [None, (0,), (1,)]


def test_an_item_that_drops_connection_after_connection_opens_one(opened):
    as_items(lambda: [SqliteHook("one").get_conn().execute("SELECT 1").fetchone() for _ in range(50)])
    assert len(opened) == 1


def test_a_closed_connection_is_closed_to_its_item():
    def item():
        (connection := SqliteHook("one").get_conn()).close()
        connection.close()
        assert isinstance(connection, sqlite3.Connection)
        connection.cursor()

    [error] = as_items(item)
    assert isinstance(error, sqlite3.InterfaceError)


def test_what_an_item_sets_on_its_connection_is_not_passed_on():
    def altering():
        with closing(SqliteHook("one").get_conn()) as connection:
            connection.row_factory = lambda cursor, row: "altered"

    assert as_items(count, altering, count) == [(0,), None, (0,)]


def test_statements_that_leave_a_trace_on_the_session_get_their_own():
    def shadowing():
        statements = ["-- a copy\nCREATE TEMP TABLE t AS SELECT 1", "SELECT count(*) FROM t"]
        return SqliteHook("one").get_first(statements)[-1]

    assert as_items(count, shadowing, shadowing, count) == [(0,), (1,), (1,), (0,)]


SHADOW = "CREATE TABLE temp.t AS SELECT 1"


@pytest.mark.parametrize(
    "run",
    [
        lambda hook: hook.run(SHADOW),
        lambda hook: hook.get_conn().execute(SHADOW),
        lambda hook: hook.get_cursor().execute(SHADOW),
        lambda hook: hook.get_cursor().execute("SELECT 1").execute(SHADOW),
        lambda hook: hook.get_conn().execute("SELECT 1").execute(SHADOW),
        lambda hook: hook.get_cursor().executescript(SHADOW),
        lambda hook: hook.get_cursor().connection.execute(SHADOW),
    ],
)
def test_a_session_is_not_passed_on_after_a_statement_that_is_not_known_to_be_harmless(run):
    assert as_items(count, lambda: run(SqliteHook("one")) and None, count) == [(0,), None, (0,)]


def test_harmless_statements_on_a_cursor_keep_the_connection_and_leave_no_row_id(opened):
    def item():
        with closing(connection := SqliteHook("one").get_conn()), connection:
            cursor = connection.cursor()
            cursor.execute("INSERT OR IGNORE INTO t (rowid, x) VALUES (7, ?)", [1])
            return cursor.lastrowid, list(cursor.execute("SELECT x FROM t")), next(cursor.execute("SELECT 2"))

    assert as_items(item, item) == [(7, [(1,)], (2,)), (0, [(1,)], (2,))]
    assert len(opened) == 1
