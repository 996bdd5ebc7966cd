"""An overloaded server carries out a request long after its client has sent it again and moved on."""

import json
from pathlib import Path

from taskiter_conformance.proxy import Proxy
from taskiter_conformance.stack import in_dag_file
from taskiter_runner.report.overview import fetch
from taskiter_runner.report.rest import Task

OFTEN = {"AIRFLOW__TASKITER__CHECKPOINT_SECONDS": "0.2"}
STATES = ["failed" if index in (8, 9) else "success" for index in range(20)]


def read(run):
    run.execute("read").wait()
    return run.xcom("read")


def firsts(proxy, route):
    """Return the first request to each address."""
    found = {exchange.route: exchange for exchange in reversed(proxy.exchanges(route))}
    assert found
    return list(found.values())


if in_dag_file():
    # Their tasks run through a proxy, which has the server carry out some of their requests again later.

    import time

    from airflow.sdk import dag, task

    from taskiter_runner import ItemPolicy, records

    @dag(tags=["steered"])
    def late_writes():
        @task(task_concurrency=1, item_policy=ItemPolicy(tolerated_failures=2))
        def work(x, ti, dag_run):
            time.sleep(1.5 if x == 6 and ti.try_number == 1 else 0)
            assert x not in dag_run.conf.get("failing", (8, 9)) or (ti.try_number > 1 and "failing" in dag_run.conf)
            ti.xcom_push("pushed", ti.try_number)
            return ti.try_number

        @task
        def read(values, found, ti):
            pulled = [list(ti.xcom_pull("work", key=key)) for key in ("return_value", "pushed")]
            assert pulled == [list(values)] * 2
            return {"values": list(values), "states": [each.state for each in found]}

        output = work.iterate(x=list(range(20)))
        read(output, records(output))

    late_writes()


def test_late_writes_bring_back_no_running_account_no_checkpoint_and_no_old_result(dags, stored):
    run = dags.trigger("late_writes", held=True)
    with Proxy(dags.url) as first, Proxy(dags.url) as second:
        run.execute("work", api_url=first.url, env=OFTEN).wait()
        for exchange in firsts(first, "POST */taskiter.re*") + firsts(first, "PUT */taskiter.checkpoint*"):
            assert first.forward(exchange).status < 300
        assert [run.xcom("work", f"taskiter.{key}")["state"] for key in ("records", "report")] == ["running"] * 2
        assert len(stored(run)) >= 2
        assert read(run) == {"values": [1] * 18, "states": STATES}
        report = fetch(dags.url, dags.login("admin"), Task(run.dag_id, run.run_id, "work")).report
        assert (report.state, report.counts.done) == ("success", 20)

        run.clear().execute("work", api_url=second.url).wait()
        for exchange in first.exchanges("POST */xcoms/*"):
            first.forward(exchange)
        assert read(run) == {"values": [2] * 18, "states": STATES}
        for exchange in second.exchanges("DELETE */xcoms/*"):
            second.forward(exchange)
        assert read(run.clear("read")) == {"values": [2] * 18, "states": STATES}


def test_a_header_that_lands_late_costs_a_clear_no_finished_item(dags, stored):
    run = dags.trigger("late_writes", {"failing": [17, 18, 19]}, held=True)
    with Proxy(dags.url) as proxy:
        run.execute("work", api_url=proxy.url, env=OFTEN).wait()
        (header,) = firsts(proxy, "PUT */taskiter.checkpoint")
        old = json.loads(header.body)
        header.body = json.dumps({**old, "value": {**old["value"], "streams": []}}).encode()
        assert proxy.forward(header).status < 300
    run.clear().execute("work").wait()
    assert read(run)["values"] == [1] * 17 + [2] * 3


def test_a_handle_whose_object_is_gone_is_never_read_as_its_path(dags, tmp_path):
    env = {
        "AIRFLOW__CORE__XCOM_BACKEND": "airflow.providers.common.io.xcom.backend.XComObjectStorageBackend",
        "AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_PATH": tmp_path.as_uri(),
        "AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_THRESHOLD": "0",
    }
    run = dags.trigger("late_writes", held=True)
    with Proxy(dags.url) as first:
        run.execute("work", api_url=first.url, env=env).wait()
        Path(run.xcom("work").removeprefix("file://")).unlink()
        run.execute("read", env=env).wait()
        assert "the result of work is missing from the XCom backend" in run.log("read")

        run.clear().execute("work", env=env).wait()
        for exchange in first.exchanges("POST */xcoms/*"):
            first.forward(exchange)
    run.execute("read", env=env).wait()
    assert json.loads(Path(run.xcom("read").removeprefix("file://")).read_text())["values"] == [2] * 18
