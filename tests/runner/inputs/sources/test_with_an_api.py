import sys

import pytest

from taskiter_conformance import services
from taskiter_conformance.crm import Crm
from taskiter_conformance.stack import Run, in_dag_file
from taskiter_runner.cli import main

DAGS = "../../../../examples/customers_to_a_warehouse.py"


@pytest.fixture(scope="module")
def crm(stack):
    return Crm(stack)


if in_dag_file("listing.py"):
    # A paginated API, read and called over shared connections. Running this file runs it under dag.test().

    import aiohttp
    from airflow.providers.http.hooks.http import HttpHook
    from airflow.sdk import DAG, Connection, task

    from taskiter_runner import ItemPolicy, resource, source

    @resource
    async def api():
        url = (await Connection.async_get("crm")).host
        async with aiohttp.ClientSession(f"{url}/", raise_for_status=True) as session:
            yield session

    @resource(per="thread")
    def http():
        with (hook := HttpHook("GET", "crm")).get_conn() as session:
            yield lambda path: session.get(hook.url_from_endpoint(path)).json()

    @source
    async def customers(session):
        cursor = ""
        while cursor is not None:
            async with session.get("customers", params={"cursor": cursor}) as response:
                page = await response.json()
            for customer in page["customers"]:
                yield customer["id"]
            cursor = page["next"]

    @source
    def even(ids):
        yield from (id for id in ids if id % 2 == 0)

    @task(task_concurrency=8, item_policy=ItemPolicy(adaptive=True))
    async def enrich(id, session):
        async with session.get(f"customers/{id}") as response:
            return (await response.json())["id"]

    @task(
        task_concurrency=3,
        item_policy=ItemPolicy(key="{id}", batch_size=7, rate_limit="1000/s", cost=lambda id: len(id)),
    )
    def again(id, get):
        return [get(f"customers/{each}")["id"] for each in id]

    @task(item_policy=ItemPolicy(batch_size=100, run_in="process"))
    def following(id, get):
        return [each + 1 for each in id]

    @task
    def shown(ids):
        return [[record.key, record.value] for record in ids.records()]

    with DAG("crm", tags=["steered"]) as dag:
        ids = enrich.partial(session=api()).iterate(id=customers(api()))
        shown(following.partial(get=http()).iterate(id=again.partial(get=http()).iterate(id=even(ids))))

    if __name__ == "__main__":
        dag.test()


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
