import sys

import pytest

from taskiter_conformance import services
from taskiter_conformance.crm import Crm
from taskiter_conformance.stack import Run
from taskiter_runner.cli import main

DAGS = ["dags/listing.py", "../../../examples/customers_to_a_warehouse.py"]


@pytest.fixture(scope="module")
def crm(stack):
    return Crm(stack)


@pytest.mark.needs("initdb")
def test_a_listing_ends_in_a_table_and_its_dead_letters_and_a_rerun_makes_it_whole(dags, crm, monkeypatch):
    account = crm.account(customers=1200, page_size=200, lost_every=400, cap=8, latency=0.01)
    dags.set_connection("crm", "http", host=account.url)
    with services.engine_for(services.postgresql(dags, "dwh")).connect() as database:
        ask = database.exec_driver_sql
        ask("CREATE TABLE customers (id int PRIMARY KEY, name text, orders int)")
        ask("CREATE TABLE dead_letters (run text, key text, input json, error text)")
        everyone, lost = [(n, f"Customer {n}", n % 7) for n in range(1200)], (200, 600, 1000)

        run = dags.trigger("customers_to_a_warehouse", logical_date="2026-01-01T00:00:00Z").wait()
        assert ask("SELECT * FROM customers ORDER BY id").all() == [row for row in everyone if row[0] not in lost]
        letters = ask("SELECT key, input, error LIKE '%%404%%' FROM dead_letters ORDER BY key::int").all()
        assert letters == [(str(n), {"customer": {"id": n}}, True) for n in lost]
        assert account.usage()["connections"] <= 64

        account.change(lost_every=None)
        monkeypatch.setenv("AIRFLOW_CLI_TOKEN", dags.login("admin"))
        assert main(["rerun", run.dag_id, run.run_id, "enrich", "--failed", "--url", dags.url]) == 0
        assert run.wait().state == "success"
        assert ask("SELECT * FROM customers ORDER BY id").all() == everyone
        assert (ask("SELECT * FROM dead_letters").all(), account.usage()["served"]) == ([], 1200 + len(lost))


def test_under_dag_test_items_start_while_the_source_pages_and_all_share_few_connections(dags, crm):
    account = crm.account(customers=600, page_size=200, cap=3, latency=0.001)
    dags.set_connection("crm", "http", host=account.url)
    dags.sql("UPDATE dag SET is_paused = :paused WHERE dag_id = 'crm'", paused=True)  # Against the scheduler.
    assert dags.spawn("crm-test", sys.executable, dags.home / "dags" / "listing.py").wait(240) == 0
    [(run_id,)] = dags.sql("SELECT run_id FROM dag_run WHERE dag_id = 'crm'")
    assert Run(dags, "crm", run_id).xcom("shown") == [[str(id), id + 1] for id in range(0, 600, 2)]
    usage = account.usage()
    assert usage["pages_before_first_call"] == 1
    assert usage["connections"] <= 8 + 1 + 3
