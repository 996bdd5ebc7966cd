from taskiter_conformance.stack import in_dag_file

DAGS = "dags/both_ways.py"


def test_the_retry_of_an_item_whose_connection_died_gets_a_new_one(runs):
    expanded, iterated = runs("dead_connection_expand"), runs("dead_connection_iterate")
    assert expanded.xcom("results") == {"thread": "[1, 2]"}
    assert iterated.xcom("results") == dict.fromkeys(["thread", "timed", "process", "batch"], "[1, 2]")
    assert set(iterated.states.values()) == {"success"}


if in_dag_file():
    # A connection that dies, and a stream that stalls past the timeout.

    import asyncio
    import os
    import socket
    from contextlib import closing
    from datetime import timedelta
    from pathlib import Path

    import tenacity
    from airflow.sdk import task
    from both_ways import both_ways, collect, note

    from taskiter_runner import ItemPolicy, resource

    class Connection:
        is_open = True

        def query(self, n, name):
            trace = Path(os.environ["AIRFLOW_HOME"], f"died-{os.environ['AIRFLOW_CTX_DAG_RUN_ID']}-{name}")
            if n == 2 and not trace.exists():
                trace.touch()
                self.is_open = False
            if not self.is_open:
                raise ConnectionResetError
            return n

        def close(self):
            if not self.is_open:
                raise BrokenPipeError

    @resource(per="thread")
    def connection():
        with closing(Connection()) as db:
            yield db

    def query(n, name, db=None):
        return (db or Connection()).query(n, name)

    def query_many(n, name, db):
        try:
            return [db.query(each, name) for each in n]
        except ConnectionError as error:
            return [error]

    @both_ways()
    def dead_connection(over):
        if over.method == "expand":
            collect(over(task(query, task_id="thread", retries=1).partial(name=""), n=[1, 2]))
            return
        ways = {"thread": {}, "timed": {"timeout": 600}, "process": {"run_in": "process"}, "batch": {"batch_size": 1}}
        outputs = []
        for name, way in ways.items():
            policy = ItemPolicy(retries=1, retry_delay=0.01, **way)
            work = task(query_many if name == "batch" else query, task_id=name, task_concurrency=1, item_policy=policy)
            outputs.append(over(work.partial(name=name, db=connection()), n=[1, 2]))
        collect(*outputs)

    @tenacity.retry(stop=tenacity.stop_after_attempt(2))
    def download(name):
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
            note(name, "sent")
            body = client.makefile("rb").read()
            note(name, "stored")
            assert body

    async def adownload(name):
        await asyncio.to_thread(download, name)

    @both_ways()
    def stalled_stream(over):
        for name in ["thread"] if over.method == "expand" else ["thread", "process"]:
            limit = {"item_policy": ItemPolicy(timeout=1, run_in=name)}
            limit = {"execution_timeout": timedelta(seconds=1)} if over.method == "expand" else limit
            over(task(lambda name: download(name), task_id=name, **limit), name=[name])
        if over.method == "iterate":
            over(task(adownload, task_id="loop", item_policy=ItemPolicy(timeout=1)), name=["loop"])


def test_a_read_that_times_out_is_neither_taken_for_complete_nor_sent_again(runs):
    for method, tasks in [("expand", ["thread"]), ("iterate", ["loop", "process", "thread"])]:
        run = runs(f"stalled_stream_{method}")
        assert set(run.states.values()) == {"failed"}
        notes = (run.stack.home / f"notes-{run.run_id}").read_text().splitlines()
        assert sorted(notes) == [f'["{task}", "sent"]' for task in tasks]
