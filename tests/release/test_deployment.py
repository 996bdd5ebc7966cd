"""A deployment as it is meant to be: the built wheel on the Dag processor and the worker, nothing on the server."""

import subprocess
from pathlib import Path

import pytest

from taskiter_conformance.stack import Stack, copy_environment, in_dag_file

pytestmark = pytest.mark.needs("uv")

DAGS = "dags/comms.py"


@pytest.fixture(scope="module")
def stack(request, uv, dist, tmp_path_factory):
    server = copy_environment(tmp_path_factory.mktemp("server"), with_package=False)
    worker = copy_environment(tmp_path_factory.mktemp("worker"), with_package=False)
    uv("pip", "install", "--python", worker, "--no-deps", "--compile-bytecode", *dist.glob("*.whl"))
    python = {"api-server": server, "scheduler": server, "dag-processor": worker, "worker": worker}
    with Stack(python=python, database=request.config.getoption("database")) as stack:
        yield stack


def test_the_scheduler_and_the_api_server_lack_the_package(stack):
    for component in ("scheduler", "api-server"):
        probe = stack.spawn("probe", stack.python[component], "-c", "import taskiter_runner", stderr=subprocess.PIPE)
        assert b"No module named 'taskiter_runner'" in probe.communicate()[1]


if in_dag_file():
    import inspect

    from airflow.sdk import dag, task

    import comms

    @dag
    def orders():
        @task(retries=1, task_concurrency=2, queue="shop")
        def price(order, ti=None):
            if order == 2 and ti.try_number == 1:
                raise ValueError("the first try fails")
            return [comms.greet(order), ti.try_number]

        @task
        def collect(prices):
            return {"prices": list(prices), "read by": inspect.getfile(type(prices))}

        collect(price.iterate(order=[1, 2, 3]))

    orders()


def test_an_iterated_task_is_scheduled_and_retried(runs):
    run = runs("orders")
    assert run.states == {"price": "success", "collect": "success"}
    assert run.tries == {"price": 2, "collect": 1}
    assert [attempt for _, attempt in run.xcom("collect")["prices"]] == [1, 2, 1]


def test_the_wheel_runs_beside_a_users_own_comms_module(runs, stack):
    collected = runs("orders").xcom("collect")
    assert [text for text, _ in collected["prices"]] == ["order 1", "order 2", "order 3"]
    assert Path(collected["read by"]).is_relative_to(Path(stack.python["worker"]).parents[1])


def test_an_iterated_task_is_shown(runs, stack):
    run = runs("orders")
    shown = stack.api("GET", "/dags/orders/tasks/price")
    assert (shown["operator_name"], shown["queue"], shown["retries"]) == ("@task", "shop", 1)
    assert not shown["is_mapped"]
    assert run.instances["price"]["operator_name"] == "@task"
    graph = stack.http.get("/ui/structure/structure_data", params={"dag_id": "orders"}).raise_for_status().json()
    assert [(edge["source_id"], edge["target_id"]) for edge in graph["edges"]] == [("price", "collect")]
    grid = stack.http.get("/ui/grid/structure/orders").raise_for_status().json()
    assert [node["id"] for node in grid] == ["price", "collect"]
    for deserialize in (False, True):
        entry = f"{run.path}/taskInstances/price/xcomEntries/return_value"
        assert stack.api("GET", entry, params={"deserialize": deserialize})["value"]


def test_an_iterated_task_is_cleared(runs):
    run = runs("orders").clear("price", include_downstream=True).wait()
    assert run.tries == {"price": 3, "collect": 2}
    assert run.xcom("collect")["prices"] == [["order 1", 3], ["order 2", 3], ["order 3", 3]]
