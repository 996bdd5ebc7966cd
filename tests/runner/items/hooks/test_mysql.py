"""For make test-mysql, which has the provider and a server."""

import json
from contextlib import closing

import pytest

from tests.runner.items.hooks.steps import as_items

mysql = pytest.importorskip("airflow.providers.mysql.hooks.mysql")

SESSION = """SELECT CONNECTION_ID(), @x, @first, DATABASE(), @@time_zone, @@sql_mode, @@autocommit,
    @@character_set_client, @@collation_connection, IS_USED_LOCK('mine'), LAST_INSERT_ID()"""
CHANGES = [
    "SELECT 1 INTO @x",
    "# a note\nSET time_zone = '+07:00', sql_mode = '', @first = 2",
    "DO GET_LOCK('mine', 0), LAST_INSERT_ID(7)",
    "SET NAMES latin1",
    "USE mysql",
]


@pytest.mark.parametrize("has_database", [True, False])
@pytest.mark.parametrize("client", ["mysqlclient", "mysql-connector-python"])
def test_the_next_item_has_the_same_connection_and_a_session_as_new(stack, monkeypatch, client, has_database):
    if (url := stack.engine.url).get_backend_name() != "mysql":
        pytest.skip("it needs --database mysql")
    fields = {"conn_type": "mysql", "host": url.host, "port": url.port, "login": url.username, "password": url.password}
    fields |= {"schema": url.database if has_database else None, "extra": {"client": client}}
    monkeypatch.setenv("AIRFLOW_CONN_SHOP", json.dumps(fields))

    def hook():
        return mysql.MySqlHook("shop", init_command="SET @first = 1")

    def changing():
        with closing(hook().get_conn()) as connection, closing(connection.cursor()) as cursor:
            for statement in CHANGES:
                cursor.execute(statement)

    before, error, after = as_items(lambda: hook().get_first(SESSION), changing, lambda: hook().get_first(SESSION))
    assert (error, before[1:3]) == (None, (None, 1))
    assert after == before
