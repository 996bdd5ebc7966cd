"""Each sample is all that one release had stored of a half-done run. This code carries that run on."""

import json
import sys
from importlib import metadata
from pathlib import Path

import pytest
import sqlalchemy

from taskiter_runner.cli import main
from taskiter_runner.report.rest import Task, with_rest

DAGS = "dags/stored.py"
VERSIONS = ["0.1.0", "0.2.0", "0.3.0"]
SET_TRIES = (
    "UPDATE task_instance SET try_number = :try_number, max_tries = :max_tries "
    "WHERE run_id = :run_id AND dag_id = :dag_id"
)
FAILURE = [4, "row 4", "ValueError: 4 is bad"]


def restored(stack, version, run_id=None, is_wanted=lambda stored: True, dag_id="stored"):
    run = stack.trigger(dag_id, held=True, dag_run_id=(run_id := run_id or version))
    stack.sql(SET_TRIES, try_number=2, max_tries=2, **(of_run := {"run_id": run_id, "dag_id": dag_id}))  # Cleared.
    xcoms = "xcom_v2" if sqlalchemy.inspect(stack.engine).has_table("xcom_v2") else "xcom"
    for stored in filter(is_wanted, json.loads(Path(__file__).with_name(f"stored-by-{version}.json").read_text())):
        if stored.get("dag_id", "stored") != dag_id:
            continue
        path, index = f"{run.path}/taskInstances/{stored['task_id']}", {"map_index": stored["map_index"]}
        task = stored["task_id"] + (f"[{stored['map_index']}]" if stored["map_index"] >= 0 else "")
        if stored["state"] == "success":
            then, now = stored["xcoms"]["taskiter.report"]["ti_id"], run.mark(task, "success").instances[task]["id"]
            for key, value in json.loads(json.dumps(stored["xcoms"]).replace(then, now)).items():
                # REST refuses a value that Airflow's serde has made.
                stack.api("POST", f"{path}/xcomEntries", json={"key": key, "value": "to be replaced", **index})
                stack.sql(
                    f"UPDATE {xcoms} SET value = :value WHERE value LIKE '%to be replaced%'", value=json.dumps(value)
                )
            for key, value in stored.get("variables", {}).items():
                stack.api("POST", "/variables", json={"key": key.replace(then, now), "value": value.replace(then, now)})
        store, ti_id = json.dumps(stored["state_store"]), run.instances[task]["id"]
        if "id" in stored and stored["state"] is None:  # A rerun is for the try that its clear has made.
            store = store.replace(stored["id"], ti_id)
        if "id" in stored and stored["state"] in (None, "success") and stored["map_index"] < 0:
            tries = {name: stored[name] for name in ("try_number", "max_tries")}
            if stored["state"] is None and not metadata.version("apache-airflow-core").startswith("3.3."):
                tries["try_number"] += 1  # The clear gives the next try its number there, and not the scheduler.
            stack.sql(f"{SET_TRIES} AND task_id = :task", **tries, **of_run, task=task)
        for key, value in json.loads(store).items():
            stack.api("PUT", f"{path}/state-store/{key}", params=index, json={"value": value})
    return run


@pytest.fixture(scope="module")
def carried_on(dags):
    runs = {version: restored(dags, version) for version in VERSIONS}
    dags.api("PATCH", "/dags/stored", json={"is_paused": False})
    return {version: run.wait() for version, run in runs.items()}


@pytest.fixture(params=VERSIONS)
def stored(request, carried_on):
    return carried_on[request.param]


def test_a_result_opens_with_what_its_release_knew_of_the_items(stored):
    read = stored.xcom("read_finished")
    assert read["values"] == [[index, index, "then", 2100] for index in (0, 2, 3, 5)]
    assert read["failures"] == [FAILURE]
    states = ["success", "skipped", "success", "success", "failed", "success"]
    assert [record[:2] for record in read["records"]] == [list(pair) for pair in enumerate(states)]
    assert read["records"][4][2] is (None if stored.run_id == "0.1.0" else True)


@pytest.mark.parametrize("task", ["half_done", "spread"])
def test_a_half_done_task_finishes_without_repeating_an_item(stored, task):
    read = stored.xcom(f"read_{task}")
    assert read["values"] == [[index, index, "now" if index == 4 else "then", 0] for index in (0, 2, 3, 4, 5)]
    assert [state for _, state, _ in read["records"]] == ["success", "skipped", *["success"] * 4]


def test_a_report_opens(stored, monkeypatch, capsys):
    monkeypatch.setenv("AIRFLOW_CLI_TOKEN", stored.stack.login("admin"))
    main(["report", "stored", stored.run_id, "finished", "--url", stored.stack.url])
    assert "4 is bad" in capsys.readouterr().out


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_rerun_that_was_asked_for_is_carried_out(carried_on, version):
    read = carried_on[version].xcom("read_to_rerun")
    assert read["values"] == [[index, index, "now" if index == 2 else "then", 2100] for index in (0, 2, 3, 5)]
    assert (read["failures"], read["records"][4]) == ([FAILURE], ["row-4", "failed", True])


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_the_failures_of_an_earlier_try_open(carried_on, dags, version):
    async def failures(rest):
        past = await rest.past_try(await rest.instance(Task("stored", version, "finished")), 1)
        return [[each.index, each.label, str(each.fault)] for each in past.failed_entries()]

    assert with_rest(dags.url, dags.login("admin"), failures) == [FAILURE]


@pytest.mark.parametrize("order", [(1, 0), (0, 1)])
def test_a_share_that_had_not_begun_agrees_with_one_that_was_half_done(carried_on, dags, order):
    run = restored(dags, "0.2.0", f"share_{order[0]}_first", lambda stored: stored["map_index"] == 1)
    for task in (*(f"spread__shares[{number}]" for number in order), "spread", "read_spread"):
        run.execute(task).wait(120)
    assert [(index, when) for index, _, when, _ in run.xcom("read_spread")["values"]] == [
        (index, "then" if index in (3, 5) else "now") for index in (0, 2, 3, 4, 5)
    ]
    assert (run.xcom("spread__shares[0]", "taskiter.share")["own"] is None) == (order[0] == 1)


def test_an_item_of_a_group_carries_on_at_its_step(dags):
    run = restored(dags, "0.3.0", dag_id="stored_group")
    for task in ("piped", "read"):
        run.execute(task).wait(120)
    assert run.xcom("read") == [[index, "then", "now" if index == 4 else "then"] for index in range(6)]


def test_an_incremental_task_runs_what_has_changed_since(dags):
    restored(dags, "0.3.0", dag_id="stored_nightly")
    run = dags.trigger("stored_nightly", held=True)
    for task in ("sync", "read", "removed"):
        run.execute(task).wait(120)
    kept = 4 if sys.version_info[:2] == (3, 11) else 0  # The sample's Python is a part of its task's code.
    assert run.xcom("read") == [[index, "then" if index < kept else "now"] for index in range(1, 6)]
    assert run.xcom("removed") == [["0", [0, "then"]]]
