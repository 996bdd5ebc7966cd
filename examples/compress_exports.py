"""A Dag that compresses every CSV file in a folder, four at a time, and then announces one asset event."""

from pathlib import Path

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import Asset, dag, task


@dag(params={"folder": "/data/exports"})
def compress_exports():
    @task
    def exports(params):
        return [{"FILE": str(path)} for path in sorted(Path(params["folder"]).glob("*.csv"))]

    BashOperator.partial(
        task_id="compress",
        bash_command='gzip --keep --force -- "$FILE"',
        append_env=True,
        outlets=[Asset("compressed_exports")],
        task_concurrency=4,
    ).iterate(env=exports())


compress_exports()
