import select
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import sqlalchemy

from taskiter_conformance.stack import database, in_dag_file
from taskiter_conformance.stack.processes import Processes

if in_dag_file("limits.py"):
    # Items that run into time limits.

    from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
    from airflow.providers.http.operators.http import HttpOperator
    from airflow.sdk import dag, task

    from taskiter_runner import ItemPolicy

    @task(trigger_rule="all_done", multiple_outputs=False)
    def shown(results):
        return {name: [list(each), [failure.error for failure in each.failures]] for name, each in results.items()}


@pytest.fixture
def silent_service(dags):
    """It never answers ``/never``, and says at ``/count`` how many of those callers are still waiting."""
    callers, over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/never":
                callers.append(self.connection)
                over.wait()
            else:
                hung_up, _, _ = select.select(callers, [], [], 0)
                self.send_response(200)
                self.end_headers()
                self.wfile.write(b"%d of %d" % (len(callers) - len(hung_up), len(callers)))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        dags.set_connection("silent", "http", host=f"http://127.0.0.1:{server.server_port}")
        yield
        over.set()
        server.shutdown()


@pytest.fixture
def postgres(dags):
    with ExitStack() as on_stop:
        on_stop.callback((processes := Processes()).close)
        url = sqlalchemy.make_url(database.postgresql_server(processes, dags.env, on_stop))
        login = {"login": url.username, "password": url.password, "schema": url.database}
        dags.set_connection("postgres", "postgres", host=url.host, port=url.port, **login)
        yield


if in_dag_file("limits.py"):

    @dag(tags=["steered"])
    def interrupted():
        options = {"task_concurrency": 1, "item_policy": ItemPolicy(timeout=3, tolerated_failures=2)}
        database = {"conn_id": "postgres", "handler": lambda cursor: cursor.fetchone()[0]}
        queries = SQLExecuteQueryOperator.partial(task_id="postgres", **database, **options).iterate(
            sql=["SELECT pg_sleep(600)"] * 2 + ["SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"]
        )
        calls = HttpOperator.partial(task_id="http", http_conn_id="silent", method="GET", **options).iterate(
            endpoint=["never", "never", "count"]
        )
        shown({"postgres": queries.output, "http": calls.output})

    interrupted()


@pytest.mark.needs("initdb")
@pytest.mark.usefixtures("postgres", "silent_service")
def test_a_query_or_a_call_that_times_out_is_ended_before_its_slot_is_used_again(dags):
    shown = dags.trigger("interrupted").wait().xcom("shown")
    assert [shown[task][0] for task in ("postgres", "http")] == [[0], ["0 of 2"]]
    assert all(len(errors) == 2 and "timed out after 3 s" in errors[0] for _, errors in shown.values())
