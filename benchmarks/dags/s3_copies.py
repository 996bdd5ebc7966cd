"""Item ``i`` copies an object to the key ``RUN/i``."""

from concurrent.futures import ThreadPoolExecutor

from airflow.providers.amazon.aws.hooks.s3 import S3Hook
from airflow.providers.amazon.aws.operators.s3 import S3CopyObjectOperator
from airflow.sdk import DAG, task

WIDTH = 8


@task
def keys(dag_run=None):
    return [f"{dag_run.run_id}/{number}" for number in range(dag_run.conf["items"])]


@task
def check(run_id=None):
    return len(S3Hook("s3").list_keys("files", f"{run_id}/"))


with DAG("s3_operator"):
    buckets = {"source_bucket_name": "files", "dest_bucket_name": "files"}
    (
        S3CopyObjectOperator.partial(
            task_id="work", aws_conn_id="s3", source_bucket_key="original", **buckets, task_concurrency=WIDTH
        ).iterate(dest_bucket_key=keys())
        >> check()
    )

with DAG("s3_hook"):

    @task(task_concurrency=WIDTH)
    def work(key):
        S3Hook("s3").copy_object("original", key, "files", "files")

    work.iterate(key=keys()) >> check()

with DAG("s3_by_hand"):

    @task
    def work(keys):
        client, source = S3Hook("s3").get_conn(), {"Bucket": "files", "Key": "original"}

        def copy(key):
            client.copy_object(Bucket="files", Key=key, CopySource=source, ACL="private")

        with ThreadPoolExecutor(WIDTH) as pool:
            list(pool.map(copy, keys))

    work(keys()) >> check()
