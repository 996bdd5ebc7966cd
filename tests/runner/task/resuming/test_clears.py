import base64
import json

import pytest

from taskiter_conformance.proxy import Fault, Proxy
from taskiter_conformance.stack import in_dag_file
from taskiter_runner.storage import segments

DAGS = "dags/diary.py"


if in_dag_file():
    # Each item returns the number of the try that ran it.

    import random
    import threading

    import diary
    from airflow.sdk import dag, task
    from airflow.sdk.exceptions import AirflowSkipException

    @dag(tags=["steered"])
    def last_fails_once():
        @task
        def work(x, ti, dag_run):
            if ti.index == 2 and ti.try_number == 1:
                raise ValueError("text of the error")
            return (
                [ti.try_number, random.Random(ti.index).randbytes(size // 2).hex()]
                if (size := dag_run.conf.get("size"))
                else ti.try_number
            )

        work.iterate(x=["text of the input"] * 3)

    last_fails_once()


@pytest.mark.parametrize("clear", ["run", "task", "task, keeping its state"])
def test_a_clear_resumes_after_failure_and_runs_all_after_success(dags, values, stored, keeping_state, clear):
    tasks, options = ["work"] * (clear != "run"), keeping_state if "keeping" in clear else {}
    is_discarded = clear == "task" and bool(keeping_state)
    run = dags.trigger("last_fails_once").wait()
    assert stored(run)
    assert values(run.clear(*tasks, **options).wait()) == ([2, 2, 2] if is_discarded else [1, 1, 2])
    assert not stored(run)
    assert values(run.clear(*tasks, **options).wait()) == [3, 3, 3]
    assert not [record for record in run.log_records("work") if "checkpoint" in record["event"].lower()]


if in_dag_file():

    @dag(tags=["steered"])
    def all_skip():
        @task
        def work(x):
            diary.write("skipped", x)
            raise AirflowSkipException

        work.iterate(x=[1, 2])

    all_skip()


def test_a_finished_checkpoint_that_is_still_there_does_not_outlast_a_clear(dags, diary, stored):
    run = dags.trigger("all_skip", held=True)
    with Proxy(dags.url) as proxy:
        proxy.add(Fault("DELETE */taskiter.checkpoint*", status=400))
        run.execute("work", api_url=proxy.url).wait()
    assert stored(run)
    run.clear()
    dags.api("PATCH", "/dags/all_skip", json={"is_paused": False})
    assert run.wait().states == {"work": "skipped"}
    assert sorted(diary("skipped")) == ["1", "1", "2", "2"]


def test_a_damaged_checkpoint_makes_its_items_run_again(dags, values, stored):
    run = dags.trigger("last_fails_once").wait()
    statement = "UPDATE task_state_store SET value = replace(value, :sound, :damaged) WHERE run_id = :run_id"
    (data,) = [json.loads(value)["stored"]["segments"] for key, value in stored(run).items() if key.endswith(".0")]
    dags.sql(statement, run_id=run.run_id, sound=data, damaged=data[:40] + "AB"[data[40] == "A"] + data[41:])
    assert values(run.clear().wait()) == [2, 2, 2]
    assert "it is damaged" in run.log("work", 2)


if in_dag_file():

    @dag(tags=["steered"])
    def first_hangs_once():
        @task(retries=1, task_concurrency=2)
        def work(x, ti):
            if x == 0 and ti.try_number == 1:
                threading.Event().wait()
            return ti.try_number

        work.iterate(x=range(5))

    first_hangs_once()


def test_a_hard_kill_keeps_what_finished_beside_a_slow_item(dags, values, checkpoint_rows):
    run = dags.trigger("first_hangs_once")
    dags.wait_until(lambda: any(4 in block.indexes for block in checkpoint_rows(run)))
    run.process("work").kill()
    assert values(run.wait()) == [2, 1, 1, 1, 1]


if in_dag_file():

    @dag(tags=["steered"])
    def lazy_upstreams():
        @task
        def source(x):
            return x

        @task
        def work(x, ti, shared=None):
            if x == "last" and ti.try_number < 3:
                raise ValueError
            return ti.try_number

        mapped = source.expand(x=[0, 1])
        work.override(task_id="as_shared").partial(shared=mapped.map(str)).iterate(x=[0, 1, "last"])
        work.override(task_id="as_items").iterate(x=mapped.concat(mapped.map(lambda _: "last")))

    lazy_upstreams()


def test_a_lazy_upstream_counts_by_its_values(dags, values, keeping_state):
    run = dags.trigger("lazy_upstreams").wait()
    run.clear("as_shared", "as_items", **keeping_state).wait()
    assert "2 kept" in run.log("as_shared", 2)
    run.change_xcom("source[1]", 2).clear("as_shared", "as_items", **keeping_state).wait()
    assert values(run, "as_shared") == [3, 3, 3]
    assert values(run, "as_items") == [1, 3, 3, 3]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_object_storage_holds_the_checkpoint_and_then_only_the_results(dags, stored, tmp_path):
    env = {
        "AIRFLOW__CORE__XCOM_BACKEND": "airflow.providers.common.io.xcom.backend.XComObjectStorageBackend",
        "AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_PATH": tmp_path.as_uri(),
        "AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_THRESHOLD": "2000",
    }
    run = dags.trigger("last_fails_once", {"size": 100_000}, held=True)
    run.execute("work", env=env).wait()
    assert len(json.dumps(stored(run))) < 2000
    assert len(files_in(tmp_path)) == 2  # The checkpoint, and the records' values.
    run.clear().execute("work", env=env).wait()
    assert run.states == {"work": "success"} and not stored(run)
    blocks = [segments.decode(base64.b64decode(json.loads(page)["data"])) for page in files_in(tmp_path).values()]
    assert sorted(json.loads(text)[0] for block in blocks for text in block.values) == [1, 1, 2]


def test_a_state_store_backend_on_the_worker_holds_the_checkpoint_until_success(dags, values, stored, tmp_path):
    backend = "airflow.providers.common.io.state_store.backend.StateStoreObjectStorageBackend"
    env = {
        "AIRFLOW__WORKERS__STATE_STORE_BACKEND": backend,
        "AIRFLOW__COMMON_IO__STATE_STORE_OBJECTSTORAGE_PATH": tmp_path.as_uri(),
    }
    run = dags.trigger("last_fails_once", held=True)
    run.execute("work", env=env).wait()
    assert stored(run) and "segments" not in json.dumps(stored(run))
    assert any(b"segments" in content for content in files_in(tmp_path).values())
    run.clear().execute("work", env=env).wait()
    assert values(run) == [1, 1, 2]
    assert not stored(run) and not [path for path in files_in(tmp_path) if "checkpoint" in path.name]
