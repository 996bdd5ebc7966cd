"""
Counts the rows of every CSV file under a prefix of an S3 bucket, and copies the readable files to ``archive/``.

It needs the Amazon provider, and uses the AWS connection ``s3``.

- A bucket can change between tries. The file's name is its key, so a new file does not make those after it run again.
  Its ETag is part of the item, so a file that was overwritten does run again.
- Each item writes ``S3Hook("s3")`` as it would in any task. The costly client is reused.
- The provider's own operator does the copying, once for each record of a success.
"""

import csv
import io
from collections.abc import Iterator
from typing import Any

from airflow.providers.amazon.aws.hooks.s3 import S3Hook
from airflow.providers.amazon.aws.operators.s3 import S3CopyObjectOperator
from airflow.sdk import dag, task

from taskiter_runner import ItemPolicy, ItemRecord, XComIterable, iterate_kwargs, records, source


@source
def csv_files(bucket: str, prefix: str) -> Iterator[dict[str, str]]:
    for file in S3Hook("s3").iter_file_metadata(prefix, bucket_name=bucket):
        if file["Key"].endswith(".csv"):
            yield {"name": file["Key"], "etag": file["ETag"]}


@task(task_concurrency=16, retries=2, item_policy=ItemPolicy(key="{name}", keep_inputs="all", tolerated_failures=10))
def count_rows(bucket: str, name: str, etag: str) -> int:
    text = S3Hook("s3").read_key(name, bucket)
    return sum(1 for _ in csv.DictReader(io.StringIO(text, newline="")))


def to_archive(counted: ItemRecord[int]) -> dict[str, str]:
    assert counted.input is not None  # It is kept, because of keep_inputs="all".
    return {"source_bucket_key": counted.input["name"], "dest_bucket_key": f"archive/{counted.input['name']}"}


@task(multiple_outputs=False)
def summarize(rows: XComIterable[int]) -> dict[str, Any]:
    return {"files": len(rows), "rows": sum(rows), "unreadable": [each.key for each in rows.records("failed")]}


@dag(schedule=None)
def bucket_files(bucket: str = "files", prefix: str = "incoming/") -> None:
    rows = iterate_kwargs(count_rows.partial(bucket=bucket), csv_files(bucket, prefix))
    summarize(rows)

    archive = S3CopyObjectOperator.partial(
        task_id="archive", aws_conn_id="s3", source_bucket_name=bucket, dest_bucket_name=bucket, task_concurrency=16
    )
    iterate_kwargs(archive, records(rows, "success").map(to_archive))


bucket_files()
