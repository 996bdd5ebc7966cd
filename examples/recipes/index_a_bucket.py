"""Keeps a table in line with a bucket. It uses the connections ``s3`` and ``dwh``, and ``pages (key, text)``."""

from airflow.providers.amazon.aws.hooks.s3 import S3Hook
from airflow.providers.postgres.hooks.postgres import PostgresHook
from airflow.sdk import DAG, task

from taskiter_runner import ItemPolicy, records, source

UPSERT = "INSERT INTO pages VALUES (%s, %s) ON CONFLICT (key) DO UPDATE SET text = excluded.text"


@source
def objects(bucket):  # Items start while later pages are still being listed.
    for found in S3Hook("s3").iter_file_metadata("", bucket_name=bucket):
        yield {"key": found["Key"], "etag": found["ETag"]}


@task(task_concurrency=16, retries=2, item_policy=ItemPolicy(key="{key}", incremental=True, rate_limit="100/s"))
def index(bucket, key, etag):
    PostgresHook("dwh").run(UPSERT, parameters=[key, S3Hook("s3").read_key(key, bucket)])


@task
def forget(record):
    PostgresHook("dwh").run("DELETE FROM pages WHERE key = %s", parameters=[record.key])


with DAG("index_a_bucket", params={"bucket": "manuals"}):
    indexed = index.partial(bucket="{{ params.bucket }}").iterate_kwargs(objects("{{ params.bucket }}"))
    forget.iterate(record=records(indexed, state="removed"))
