import pytest

from taskiter_conformance.stack import in_dag_file

ITEMS, WIDTH = 40, 2

pytestmark = pytest.mark.needs("initdb")
everywhere = pytest.mark.parametrize("run_in", ["thread", "process"])


@pytest.fixture(scope="module")
def accounts(stack, crm):
    accounts = {run_in: crm.account() for run_in in ("thread", "process")}
    for run_in, account in accounts.items():
        stack.set_connection(f"crm_{run_in}", "http", host=account.url)
    return accounts


@pytest.fixture(scope="module")
def dags(database, s3, accounts, dags):
    return dags


if in_dag_file():
    # Provider operators, and a hook in a function, in threads and in worker processes.

    import uuid

    from airflow.providers.amazon.aws.hooks.s3 import S3Hook
    from airflow.providers.amazon.aws.operators.s3 import S3CopyObjectOperator
    from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
    from airflow.providers.http.operators.http import HttpOperator
    from airflow.sdk import DAG, BaseHook, task

    from taskiter_runner import ItemPolicy, source

    ITEMS, WIDTH = 40, 2

    @task
    def read(key):
        client = S3Hook("s3").get_conn()
        name = vars(client.meta).setdefault("name", uuid.uuid4().hex)
        return [client.get_object(Bucket="files", Key=key)["Body"].read().decode(), name]

    @task
    def show(results):
        return list(results)

    def first_values(rows, descriptions):
        return [rows[0][0][0]]

    for run_in in ("thread", "process"):
        with DAG(f"in_{run_in}"):
            by_default = {"task_concurrency": WIDTH, "item_policy": ItemPolicy(run_in=run_in)}
            asked = {"task_concurrency": WIDTH, "item_policy": ItemPolicy(run_in=run_in, reuse_hooks=True)}
            keys = [f"{run_in}/{number}" for number in range(ITEMS)]
            buckets = {"source_bucket_name": "files", "dest_bucket_name": "files"}
            copy = S3CopyObjectOperator.partial(
                task_id="copy", aws_conn_id="s3", source_bucket_key="original", **buckets, **by_default
            ).iterate(dest_bucket_key=keys)
            copy >> (texts := read.override(**by_default).iterate(key=keys))
            show.override(task_id="texts")(texts)

            query = SQLExecuteQueryOperator.partial(
                task_id="query",
                conn_id="dwh",
                sql="SELECT ARRAY[%s, pg_backend_pid()]",
                output_processor=first_values,
                **asked,
            ).iterate(parameters=[[number] for number in range(ITEMS)])
            show.override(task_id="rows")(query.output)

            fetch = HttpOperator.partial(
                task_id="fetch",
                http_conn_id=f"crm_{run_in}",
                method="GET",
                response_filter=lambda r: r.json()["id"],
                **asked,
            ).iterate(endpoint=[f"customers/{number}" for number in range(ITEMS)])
            show.override(task_id="ids")(fetch.output)


@everywhere
def test_s3_operators_and_hooks_make_a_client_for_each_thread_by_default(runs, run_in):
    texts, clients = zip(*runs(f"in_{run_in}").xcom("texts"), strict=True)
    assert texts == ("text",) * ITEMS
    assert len(set(clients)) <= WIDTH


@everywhere
def test_sql_operators_use_a_connection_for_each_thread(runs, run_in):
    numbers, backends = zip(*runs(f"in_{run_in}").xcom("rows"), strict=True)
    assert numbers == tuple(range(ITEMS))
    assert len(set(backends)) <= WIDTH


@everywhere
def test_http_operators_keep_their_sockets_open(runs, accounts, run_in):
    assert runs(f"in_{run_in}").xcom("ids") == list(range(ITEMS))
    assert accounts[run_in].usage()["connections"] <= WIDTH


if in_dag_file():

    @source
    def naps():
        BaseHook.get_hook("dwh")  # On a busy machine, the provider's imports would use up the first item's time.
        yield from [[0], [0], [3600], [0], [0]]

    with DAG("timed_out"):
        policy = ItemPolicy(reuse_hooks=True, timeout=5, tolerated_failures=1)
        query = SQLExecuteQueryOperator.partial(
            task_id="query",
            conn_id="dwh",
            sql="SELECT pg_backend_pid(), pg_sleep(%s)::text",
            output_processor=first_values,
            task_concurrency=1,
            item_policy=policy,
        ).iterate(parameters=naps())
        show(query.output)


def test_the_connection_of_a_query_that_timed_out_is_not_used_again(runs):
    first, second, third, fourth = runs("timed_out").xcom("show")
    assert first == second != third == fourth
