from airflow.sdk import DAG, Variable, task

from taskiter_runner import ItemPolicy, resource
from taskiter_runner.testing import make_result, run_task


@resource
def rates():
    yield Variable.get("rates", deserialize_json=True)


@task
def orders():
    raise NotImplementedError("This one asks a real service")


@task(item_policy=ItemPolicy(key="{order[id]}", tolerated_failures=1))
def price(order, rates):
    return order["cents"] * rates[order["currency"]]


@task
def summarize(prices):
    return {"total": sum(prices), "failed": [record.key for record in prices.records("failed")]}


with DAG("prices") as dag:
    summarize(price.partial(rates=rates()).iterate(order=orders()))

GOOD = {"id": "a", "cents": 100, "currency": "EUR"}
BAD = {"id": "b", "cents": 100, "currency": "???"}


def test_one_item():
    assert price.function(GOOD, rates={"EUR": 2}) == 200


def test_the_options():
    assert dag.get_task("price").item_policy.tolerated_failures == 1


def test_the_task_of_the_dag(monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_RATES", '{"EUR": 2}')
    ran = run_task(dag.get_task("price"), upstream={"orders": [GOOD, BAD]})
    assert ran.result == [200]
    assert [(record.key, record.error) for record in ran.records("failed")] == [("b", "KeyError: '???'")]


def test_the_function_with_a_stand_in_for_its_resource():
    ran = run_task(price.partial(rates={}), {"order": [GOOD, BAD]})
    assert ran.state == "failed"  # Two failures are one too many.


def test_a_task_that_reads_a_result():
    prices = make_result([200, KeyError("???"), 50], keys=["a", "b", "c"])
    assert summarize.function(prices) == {"total": 250, "failed": ["b"]}
