import httpx
import pytest

from taskiter_conformance.stack import StackError, in_dag_file

if in_dag_file():
    import os
    import time

    from airflow.sdk import Connection, Variable, dag, task

    @dag
    def a_run_shows_its_states_tries_xcoms_and_logs():
        @task(retries=1)
        def flaky(ti):
            if ti.try_number == 1:
                raise ValueError("the first try fails")
            print("the second try works")
            return [1, 2]

        @task
        def double(x):
            return x * 2

        double.expand(x=flaky())

    a_run_shows_its_states_tries_xcoms_and_logs()


def test_a_run_shows_its_states_tries_xcoms_and_logs(run):
    assert run.states == {"flaky": "success", "double[0]": "success", "double[1]": "success"}
    assert run.tries["flaky"] == 2
    assert run.xcom("double[1]") == 4
    assert run.xcom_keys("flaky") == ["return_value"]
    assert "ValueError: the first try fails" in run.log("flaky", try_number=1)
    assert "the second try works" not in run.log("flaky", try_number=1)
    assert "the second try works" in run.log("flaky")


if in_dag_file():

    @dag(tags=["steered"])
    def lookups():
        @task
        def read():
            return [Variable.get("colour"), Variable.get("colour"), Connection.get("shop").extra_dejson]

        read()

    lookups()


def test_requests_are_counted_by_task_and_route(dags):
    dags.set_variable("colour", "red")
    dags.set_variable("colour", "blue")
    dags.set_connection("shop", "generic", extra={"aisle": 7})
    run = dags.trigger("lookups").wait()
    assert run.xcom("read") == ["blue", "blue", {"aisle": 7}]
    assert run.requests("read")["GET /variables/{variable_key:path}"] == 2


if in_dag_file():

    @dag(tags=["steered"])
    def slow_at_first():
        @task
        def nap(ti):
            time.sleep(120 if ti.try_number == 1 else 0)

        nap()

    slow_at_first()


def test_a_running_task_can_be_marked_failed_and_cleared(dags):
    run = dags.trigger("slow_at_first")
    process = run.process("nap")
    run.mark("nap", "failed")
    process.kill()
    assert run.wait().states == {"nap": "failed"}
    assert run.clear("nap").wait().states == {"nap": "success"}
    assert run.tries == {"nap": 2}


if in_dag_file():

    @dag(tags=["steered"])
    def parentage():
        @task(retries=1)
        def parent(ti):
            if ti.try_number == 1:
                raise ValueError("the first try fails")
            return os.getppid()

        parent()

    parentage()


def test_a_held_run_is_executed_try_by_try_outside_the_executor(dags):
    run = dags.trigger("parentage", held=True)
    assert run.execute("parent").wait() == 0
    assert run.states == {"parent": "up_for_retry"}
    supervisor = run.execute("parent")
    assert supervisor.wait() == 0
    assert run.xcom("parent") == supervisor.pid
    with pytest.raises(StackError, match="parent is success"):
        run.execute("parent")


if in_dag_file():

    @dag(tags=["steered"])
    def busy_writer():
        @task
        def write(ti):
            while not Variable.get("enough", default=None):
                ti.xcom_push("latest", time.time())

        write()

    busy_writer()


def test_rest_writes_do_not_deadlock_with_a_writing_task(dags):
    run = dags.trigger("busy_writer").wait_for("write", "running")
    dags.wait_until(lambda: run.xcom_keys("write"))
    for number in range(100):
        dags.set_variable("meanwhile", str(number))
    dags.set_variable("enough", "yes")
    assert run.wait().states == {"write": "success"}
    assert len(dags.sql("SELECT id FROM log WHERE event = 'bulk_variables'")) > 100


def test_the_server_requires_a_login(stack):
    with httpx.Client(base_url=stack.url, trust_env=False) as client:
        assert client.get("/api/v2/dags").status_code == 401
        assert client.post("/stack/workload", json={}).status_code == 403
        viewer = {"Authorization": f"Bearer {stack.login('viewer')}"}
        assert client.get("/api/v2/dags", headers=viewer).status_code == 200
        assert client.post("/api/v2/variables", headers=viewer, json={"key": "k", "value": "v"}).status_code == 403
