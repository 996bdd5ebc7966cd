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

with DAG("lineage_spread"):
    Copy.partial(task_id="work").spread(across=2).iterate(table=["a", "b"])

with DAG("lineage_of_hooks"):

    @task(item_policy=ItemPolicy(run_in="process"), task_concurrency=1)
    def work(name):
        with ObjectStoragePath(f"file://{Path(os.environ['AIRFLOW_HOME'], name)}").open("w") as file:
            file.write(name)

    work.iterate(name=["one.txt", "two.txt"])

with DAG("lineage_of_bash"):
    BashOperator.partial(task_id="work").iterate_kwargs(
        [{"bash_command": "true", "outlets": [Asset(f"file://host/{name}")]} for name in "ab"], strict=False
    )
