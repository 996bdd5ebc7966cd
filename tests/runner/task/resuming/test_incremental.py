"""Incremental tasks under a real scheduler, on PostgreSQL and with object storage as the XCom backend."""

import json

import pytest

from taskiter_conformance.stack import Run, Stack

pytestmark = pytest.mark.needs("initdb")

DAG = """
import json, os
from pathlib import Path
from airflow.sdk import DAG, Asset, task, task_group
from airflow.sdk.exceptions import AirflowSkipException
from taskiter_runner import ItemPolicy, records, source

HOME = Path(os.environ["AIRFLOW_HOME"])
ARRIVED, CHANGED = Asset("arrived"), Asset("changed")
POLICY = {"key": "{doc[path]}", "incremental": True}

def note(text):
    with (HOME / "ran").open("a") as file:
        file.write(text + "\\n")

def listing():
    return [{"path": path, "etag": etag} for path, etag in json.loads((HOME / "listing").read_text()).items()]

@source
def documents():
    yield from listing()

with DAG("nightly", schedule=[ARRIVED]):

    @task(item_policy=ItemPolicy(**POLICY), outlets=[CHANGED], on_success_callback=lambda _: note("callback"))
    def fetch(doc, ti):
        note("fetch " + doc["path"])
        ti.xcom_push("size", doc["etag"])
        return doc["path"] * 3000 + str(doc["etag"])

    @task(item_policy=ItemPolicy(incremental=True, run_in="process"))
    def shorten(text):
        from airflow.sdk import get_current_context
        note("shorten " + text[0])
        return text[-2:] + ("" if text[0] != "b" else "/" + get_current_context()["run_id"][:0])

    @task_group(item_policy=ItemPolicy(**POLICY))
    def pipeline(doc):
        etag = task(lambda doc: note("step " + doc["path"]) or doc["etag"], task_id="etag")(doc)
        return task(lambda etag: etag * 10, task_id="tenfold")(etag)

    @task(trigger_rule="none_failed")
    def read(short, tenfold, fresh, removed, ti):
        if (HOME / "skip").exists():
            raise AirflowSkipException
        seen = {"short": list(short), "tenfold": list(tenfold), "sizes": list(ti.xcom_pull("fetch", key="size") or ())}
        seen["fresh"] = [each.key for each in fresh]
        seen["removed"] = [sorted(each.key for each in gone) for gone in removed]
        (HOME / "seen").write_text(json.dumps(seen))

    fetched = fetch.iterate(doc=documents())
    short, tenfold = shorten.iterate(text=fetched), pipeline.spread(across=2).iterate(doc=task(listing)())
    read(short, tenfold, records(fetched, fresh=True), [records(each, "removed") for each in (fetched, short, tenfold)])
"""


@pytest.fixture(scope="module")
def stack():
    config = {
        "core.xcom_backend": "airflow.providers.common.io.xcom.backend.XComObjectStorageBackend",
        "common.io.xcom_objectstorage_path": "file://{home}/objects",
        "common.io.xcom_objectstorage_threshold": 100,
    }
    with Stack(database="postgresql", config=config) as stack:
        stack.publish({"nightly.py": DAG})
        yield stack


def test_runs_of_every_kind_do_only_what_has_changed(stack):
    def night(start, **listing):
        (stack.home / "listing").write_text(json.dumps(listing))
        (stack.home / "ran").write_text("")
        run = start().wait()
        assert run.state == "success"
        ran = sorted((stack.home / "ran").read_text().splitlines())
        events = stack.sql("SELECT 1 FROM asset_event WHERE source_run_id = :run_id", run_id=run.run_id)
        return run, ran, len(events), json.loads((stack.home / "seen").read_text())

    def by_an_asset():
        (asset,) = stack.sql("SELECT id FROM asset WHERE name = 'arrived'")[0]
        stack.api("POST", "/assets/events", json={"asset_id": asset})
        (run_id,) = stack.wait_until(
            lambda: stack.sql("SELECT run_id FROM dag_run WHERE run_type = 'asset_triggered'")
        )[0]
        return Run(stack, "nightly", run_id)

    first, ran, events, _ = night(
        lambda: stack.trigger("nightly", logical_date="2026-06-01T00:00:00Z"), a=1, b=1, c=1, d=1
    )
    assert (len(ran), events) == (16, 1)

    second, ran, events, seen = night(by_an_asset, e=1, c=1, b=1, a=2)
    changed = [f"{name} {key}" for name in ("fetch", "shorten", "step") for key in "ae"]
    assert (ran, events) == (sorted(["callback", "callback", "shorten b", *changed]), 1)
    whole = {"short": ["e1", "c1", "b1/", "a2"], "tenfold": [10, 10, 10, 20], "sizes": [1, 1, 1, 2]}
    assert seen == whole | {"fresh": ["e", "a"], "removed": [["d"]] * 3}
    assert f"skipping what is unchanged since the run {first.run_id}" in second.log("fetch")
    assert "4 items, 2 succeeded, 2 unchanged; 1 key removed" in second.log("fetch")
    assert "1 item of the run" in second.log("shorten")

    stack.api("DELETE", f"/dags/nightly/dagRuns/{first.run_id}")
    del first  # A failure's report would ask for it.
    _, ran, events, seen = night(
        lambda: stack.trigger("nightly", logical_date="2020-01-01T00:00:00Z"), e=1, c=1, b=1, a=2
    )
    assert (ran, events, seen) == (["shorten b"], 0, whole | {"fresh": [], "removed": [[]] * 3})

    emptied, ran, _, seen = night(lambda: stack.trigger("nightly"))
    assert (ran, seen["short"], seen["removed"]) == ([], [], [["a", "b", "c", "e"]] * 3)
    assert len(stack.sql("SELECT 1 FROM variable")) == 2 * (1 + 1 + 3)

    (stack.home / "skip").touch()
    night(lambda: stack.trigger("nightly"), a=3)
    (stack.home / "skip").unlink()
    assert night(lambda: stack.trigger("nightly"), a=3)[3]["fresh"] == ["a"]
    assert night(lambda: emptied.clear("read"))[3]["removed"] == [["b", "c", "e"]] * 3
