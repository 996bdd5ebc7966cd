"""With the real OpenLineage provider, which is switched on only for the tasks that these tests start."""

import json

import pytest

from taskiter_conformance.stack import in_dag_file
from taskiter_runner.sdk import lineage
from taskiter_runner.sdk.assets import AssetEvents


@pytest.fixture
def emitted(dags, tmp_path):
    """Run these tries one after another, and return the run and the last event."""
    events = tmp_path / "events"
    transport = json.dumps({"type": "file", "log_file_path": str(events), "append": True})
    env = {"AIRFLOW__OPENLINEAGE__TRANSPORT": transport, "AIRFLOW__OPENLINEAGE__EXECUTION_TIMEOUT": "120"}

    def execute(dag_id, *tries, **more_env):
        run = dags.trigger(dag_id, held=True)
        for task in tries:
            run.execute(task, env=env | more_env).wait()
        assert run.states["work"] == "success"
        return run, json.loads(events.read_text().splitlines()[-1])

    return execute


def names(datasets):
    return [each["name"] for each in datasets]


if in_dag_file("lineage.py"):
    import os
    from pathlib import Path

    from airflow.providers.standard.operators.bash import BashOperator
    from airflow.sdk import DAG, Asset, BaseOperator, ObjectStoragePath, task

    from taskiter_runner import ItemPolicy

    class Copy(BaseOperator):
        def __init__(self, *, table, **kwargs):
            super().__init__(**kwargs)
            self.table = table

        def execute(self, context):
            if self.table == "flaky" and context["ti"].try_number == 1:
                raise ConnectionError

        def get_openlineage_facets_on_complete(self, task_instance):
            from airflow.providers.openlineage.extractors import OperatorLineage
            from openlineage.client.event_v2 import Dataset
            from openlineage.client.facet_v2 import documentation_dataset

            if self.table == "opaque":
                raise ValueError("no lineage for this one")
            facets = {"documentation": documentation_dataset.DocumentationDatasetFacet(description="everything")}
            return OperatorLineage(inputs=[Dataset("db", self.table)], outputs=[Dataset("db", "all", facets=facets)])

    with DAG("lineage_retried"):
        Copy.partial(task_id="work", retries=1).iterate(table=["steady", "flaky", "opaque"])


def test_lineage_has_the_datasets_of_items_kept_from_an_earlier_try(emitted):
    _, event = emitted("lineage_retried", "work", "work")
    assert (event["eventType"], names(event["inputs"])) == ("COMPLETE", ["flaky", "steady"])
    [output] = event["outputs"]
    assert (output["name"], output["facets"]["documentation"]["description"]) == ("all", "everything")


if in_dag_file("lineage.py"):
    with DAG("lineage_spread"):
        Copy.partial(task_id="work").spread(across=2).iterate(table=["a", "b"])


def test_the_collector_has_the_datasets_of_all_shares(emitted):
    _, event = emitted("lineage_spread", "work__shares[0]", "work__shares[1]", "work")
    assert event["job"]["name"] == "lineage_spread.work"
    assert (names(event["inputs"]), names(event["outputs"])) == (["a", "b"], ["all"])


if in_dag_file("lineage.py"):
    with DAG("lineage_of_hooks"):

        @task(item_policy=ItemPolicy(run_in="process"), task_concurrency=1)
        def work(name):
            with ObjectStoragePath(f"file://{Path(os.environ['AIRFLOW_HOME'], name)}").open("w") as file:
                file.write(name)

        work.iterate(name=["one.txt", "two.txt"])


def test_lineage_has_what_hooks_wrote_in_worker_processes(emitted):
    _, event = emitted("lineage_of_hooks", "work")
    assert [name.rpartition("/")[2] for name in names(event["outputs"])] == ["one.txt", "two.txt"]


if in_dag_file("lineage.py"):
    with DAG("lineage_of_bash"):
        BashOperator.partial(task_id="work").iterate_kwargs(
            [{"bash_command": "true", "outlets": [Asset(f"file://host/{name}")]} for name in "ab"], strict=False
        )


def test_an_operator_with_an_extractor_gets_no_complaint_and_keeps_its_name(emitted):
    run, event = emitted("lineage_of_bash", "work")
    assert names(event["outputs"]) == ["/a", "/b"]
    assert event["run"]["facets"]["airflow"]["task"]["operator_class_path"].endswith(".bash.BashOperator")
    assert not [each for each in run.log_records("work") if each.get("level") in ("warning", "error")]


def test_an_event_with_all_of_the_tasks_attributes_is_emitted_and_holds_no_items(emitted):
    _, event = emitted("lineage_of_bash", "work", AIRFLOW__OPENLINEAGE__INCLUDE_FULL_TASK_INFO="True")
    assert event["eventType"] == "COMPLETE"
    assert "bash_command" not in json.dumps(event["run"]["facets"]["airflow"]["task"])


def test_datasets_and_their_facets_are_capped(caplog):
    assets = AssetEvents()
    assets.add("[[], []]")  # As an item with no datasets writes it.
    for number in range(lineage.MOST_DATASETS + 1):
        assets.add(json.dumps([[], [], [["inputs", "db", f"table {number}", {"schema": "x" * 1000}]]]))
    stored = assets.to_stored()["datasets"]
    assert len(stored) == lineage.MOST_DATASETS
    assert 0 < sum(len(facets.get("schema", "")) for *_, facets in stored) <= lineage.MOST_FACET_BYTES
    assert "the first 1,000 datasets" in caplog.text
