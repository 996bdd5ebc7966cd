import json

import pytest
from airflow.providers.http.hooks.http import HttpHook

from taskiter_runner.items.hooks import advice
from tests.runner.items.hooks.steps import as_items


@pytest.fixture
def account(crm, environment):
    account = crm.account(token_seconds=3600)
    environment.setenv("AIRFLOW_CONN_CRM", json.dumps({"conn_type": "http", "host": account.url}))
    return account


@pytest.mark.parametrize("tcp_keep_alive", [True, False])
def test_items_share_a_socket_but_no_header_or_cookie(account, tcp_keep_alive):
    token = HttpHook("POST", "crm").run("token").json()["token"]

    def call(**headers):
        session = HttpHook("GET", "crm", tcp_keep_alive=tcp_keep_alive).get_conn(headers)
        found = dict(session.cookies)
        session.cookies["mine"] = "yes"
        return session.get(f"{account.url}/customers/1").status_code, found

    def with_token():
        return call(Authorization=f"Bearer {token}")

    assert as_items(with_token, call, with_token) == [(200, {}), (401, {}), (200, {})]
    assert account.usage()["connections"] == 1


def test_the_time_that_it_takes_to_connect_counts_towards_the_advice(account, monkeypatch):
    seen = []
    monkeypatch.setattr(advice.Waste, "add", lambda _, seconds, set_ups: seen.extend(each[:2] for each in set_ups))
    as_items(*[lambda: HttpHook("POST", "crm").run("token")] * 2, reuse_hooks=None)
    assert seen == [("HttpHook", (HttpHook, account.url))] * 2
