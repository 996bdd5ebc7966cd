"""An iteration and its retries where Airflow wipes a task's state at its success. `make smoke` runs this module."""

import pytest

from taskiter_conformance.proxy import Fault, Proxy
from taskiter_conformance.stack import Stack, in_dag_file

BACKEND = "airflow.providers.common.io.state_store.backend.StateStoreObjectStorageBackend"


@pytest.fixture(scope="module")
def stack():
    with Stack(components=["api-server"], config={"state_store.clear_on_success": True}) as stack:
        yield stack


if in_dag_file():
    import os
    from pathlib import Path

    from airflow.sdk import DAG, task

    with DAG("wiped"):

        @task(retries=2, task_concurrency=1)
        def work(x, ti, task_state_store):
            with Path(os.environ["AIRFLOW_HOME"], f"{ti.run_id}.items").open("a") as file:
                file.write(f"{ti.try_number}:{x} ")
            task_state_store.set("own", x)
            if (ti.try_number, x) == (1, "b"):
                raise ValueError("the first try fails")
            return x.upper()

        @task
        def read(values):
            return list(values)

        read(work.iterate(x=["a", "b"]))


@pytest.mark.parametrize("has_backend", [False, True], ids=["in the database", "in a worker's backend"])
def test_finished_items_are_kept_until_the_success_is_stored(has_backend, dags, tmp_path):
    backend = {
        "AIRFLOW__WORKERS__STATE_STORE_BACKEND": BACKEND,
        "AIRFLOW__COMMON_IO__STATE_STORE_OBJECTSTORAGE_PATH": f"file://{tmp_path}",
    }
    run, env = dags.trigger("wiped", held=True), backend if has_backend else {}

    def has_rows_and_files():
        rows = dags.sql("SELECT value FROM task_state_store WHERE run_id = :run_id", run_id=run.run_id)
        return bool(rows), any(path.is_file() for path in tmp_path.rglob("*"))

    run.execute("work", env=env).wait()
    assert run.states["work"] == "up_for_retry"
    assert has_rows_and_files() == (True, has_backend)

    with Proxy(dags.url) as proxy:
        unreported = proxy.add(Fault("PATCH */state", status=400))
        run.execute("work", api_url=proxy.url, env=env).wait()
    assert unreported.hit.is_set()
    dags.sql("UPDATE task_instance SET state = 'up_for_retry' WHERE run_id = :id AND task_id = 'work'", id=run.run_id)

    run.execute("work", env=env).wait()
    run.execute("read", env=env).wait()
    assert run.states == {"work": "success", "read": "success"}
    assert run.xcom("read") == ["A", "B"]
    assert (dags.home / f"{run.run_id}.items").read_text().split() == ["1:a", "1:b", "2:b"]
    assert has_rows_and_files() == (False, False)
