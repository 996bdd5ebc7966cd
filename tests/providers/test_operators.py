import pytest

DAGS = "dags/operators.py"
ITEMS, WIDTH = 40, 2

pytestmark = pytest.mark.needs("initdb")
everywhere = pytest.mark.parametrize("run_in", ["thread", "process"])


@pytest.fixture(scope="module")
def accounts(stack, crm):
    accounts = {run_in: crm.account() for run_in in ("thread", "process")}
    for run_in, account in accounts.items():
        stack.set_connection(f"crm_{run_in}", "http", host=account.url)
    return accounts


@pytest.fixture(scope="module")
def dags(database, s3, accounts, dags):
    return dags


@everywhere
def test_s3_operators_and_hooks_make_a_client_for_each_thread_by_default(runs, run_in):
    texts, clients = zip(*runs(f"in_{run_in}").xcom("texts"), strict=True)
    assert texts == ("text",) * ITEMS
    assert len(set(clients)) <= WIDTH


@everywhere
def test_sql_operators_use_a_connection_for_each_thread(runs, run_in):
    numbers, backends = zip(*runs(f"in_{run_in}").xcom("rows"), strict=True)
    assert numbers == tuple(range(ITEMS))
    assert len(set(backends)) <= WIDTH


@everywhere
def test_http_operators_keep_their_sockets_open(runs, accounts, run_in):
    assert runs(f"in_{run_in}").xcom("ids") == list(range(ITEMS))
    assert accounts[run_in].usage()["connections"] <= WIDTH


def test_the_connection_of_a_query_that_timed_out_is_not_used_again(runs):
    first, second, third, fourth = runs("timed_out").xcom("show")
    assert first == second != third == fourth
