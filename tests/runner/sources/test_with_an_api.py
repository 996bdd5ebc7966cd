import sys

import pytest

from taskiter_conformance.crm import Crm
from taskiter_conformance.stack import Run

DAGS = "dags/listing.py"


@pytest.fixture(scope="module")
def crm(stack):
    return Crm(stack)


def under_a_supervisor(dags):
    return dags.trigger("crm").wait()


def under_dag_test(dags):
    dags.sql("UPDATE dag SET is_paused = :paused WHERE dag_id = 'crm'", paused=True)  # Against the scheduler.
    list_runs = "SELECT run_id FROM dag_run WHERE dag_id = 'crm'"
    before = dags.sql(list_runs)
    assert dags.spawn("crm-test", sys.executable, dags.home / "dags" / "listing.py").wait(240) == 0
    [(run_id,)] = [row for row in dags.sql(list_runs) if row not in before]
    return Run(dags, "crm", run_id)


@pytest.mark.parametrize("run_it", [under_a_supervisor, under_dag_test])
def test_items_start_while_the_source_pages_and_all_share_few_connections(dags, crm, run_it):
    account = crm.account(customers=1000, page_size=200, latency=0)
    dags.set_connection("crm", "http", host=account.url)
    assert run_it(dags).xcom("shown") == list(range(0, 1000, 2))
    usage = account.usage()
    assert usage["pages_before_first_call"] == 1
    assert usage["connections"] <= 8 + 1 + 4
