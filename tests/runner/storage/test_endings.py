from taskiter_conformance.proxy import Fault

DAGS = ["dags/noise.py", "dags/endings.py"]
BACKEND = "airflow.providers.common.io.state_store.backend.StateStoreObjectStorageBackend"


def test_a_skipped_task_removes_its_checkpoint(run, state_keys):
    assert run.states == {"work": "skipped", "emptied": "skipped"}
    assert not [key for key in state_keys(run) if "checkpoint" in key]


def test_a_full_temporary_folder_fails_the_task_with_the_way_out(run):
    assert run.states == {"work": "failed"}
    assert "results can't be kept in the temporary folder" in run.log("work")
    assert "set TMPDIR on the worker" in run.log("work")


def test_clear_on_success_wipes_a_workers_backend_only_once_the_success_is_reported(dags, proxy, tmp_path):
    env = {
        "AIRFLOW__STATE_STORE__CLEAR_ON_SUCCESS": "True",
        "AIRFLOW__WORKERS__STATE_STORE_BACKEND": BACKEND,
        "AIRFLOW__COMMON_IO__STATE_STORE_OBJECTSTORAGE_PATH": f"file://{tmp_path}",
    }
    run = dags.trigger("with_state", held=True)
    unreported = proxy.add(Fault("PATCH */state", status=400))
    run.execute("work", api_url=proxy.url, env=env).wait()
    assert unreported.hit.is_set()
    dags.sql("UPDATE task_instance SET state = 'up_for_retry' WHERE run_id = :run_id", run_id=run.run_id)

    run.execute("work", env=env).wait()

    assert run.states == {"work": "success"}
    assert sorted((dags.home / f"{run.run_id}.items").read_text().split()) == ["1:0", "1:1"]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
