import signal
import time

import pytest

from taskiter_conformance.proxy import Fault, Proxy, Response
from taskiter_conformance.stack import in_dag_file

if in_dag_file():
    # Items that fork, crash, fail oddly and look things up.

    import ctypes
    import logging
    import multiprocessing
    import os
    import signal
    import sys
    import threading
    import time
    from concurrent.futures import ProcessPoolExecutor
    from datetime import timedelta

    import aiohttp
    import structlog
    from airflow.providers.http.operators.http import HttpOperator
    from airflow.providers.standard.operators.empty import EmptyOperator
    from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
    from airflow.sdk import DAG, BaseHook, Connection, Variable, dag, task, task_group

    from taskiter_runner import ItemPolicy

    @task(trigger_rule="all_done")
    def shown(result):
        return {"values": list(result), "failures": [[each.index, each.error] for each in result.failures]}

    @dag
    def an_item_gets_the_connection_that_it_set_for_itself():
        class Probe(BaseHook):
            def test_connection(self):
                return True, self.get_connection("probed").host

        class Probed(Connection):
            def get_hook(self):
                return Probe()

        @task(task_concurrency=1)
        def work(host):
            os.environ.update(AIRFLOW_CONN_OWN=f"http://{host}", AIRFLOW_VAR_OWN=host)
            tested = Probed(conn_id="probed", conn_type="generic", host=host).test_connection()[1]
            return [tested, Connection.get("own").host, Variable.get("own")]

        shown(work.iterate(host=["a", "b"]))

    an_item_gets_the_connection_that_it_set_for_itself()


def test_an_item_gets_the_connection_that_it_set_for_itself(run):
    assert run.xcom("shown")["values"] == [["a"] * 3, ["b"] * 3]


if in_dag_file():

    @dag
    def a_key_that_airflow_would_refuse_fails_its_own_item():
        @task(item_policy=ItemPolicy(tolerated_failures=5))
        def work(x) -> dict:
            return {["k" * 512, "k" * 513, "a\nb", "\udc80", "?a", "..", "a b/é"][x]: x}

        shown(work.iterate(x=range(7)))

    a_key_that_airflow_would_refuse_fails_its_own_item()


def test_a_key_that_airflow_would_refuse_fails_its_own_item(run):
    failures = dict(run.xcom("shown")["failures"])
    assert list(failures) == [1, 2, 3, 4, 5]
    assert all("Airflow can't store the XCom key" in error for error in failures.values())
    assert "it has 513 characters, and the limit is 512" in failures[1]
    assert {"k" * 512, "a b/é"} <= set(run.xcom_keys("work"))


if in_dag_file():

    @dag
    def a_lone_surrogate_in_an_error_loses_no_failure():
        @task(task_concurrency=1, item_policy=ItemPolicy(label="{x}\udc81"))
        def work(x):
            if x:
                raise KeyError("other")
            try:
                raise OSError("a\udc80b")
            except OSError:
                logging.getLogger("airflow.task").exception("own line")
                raise

        work.iterate(x=range(3))

    a_lone_surrogate_in_an_error_loses_no_failure()


def test_a_lone_surrogate_in_an_error_loses_no_failure(run):
    log = run.log("work")
    assert [f"work[{x}] ({x}\ufffd) failed: " in log for x in range(3)] == [True] * 3
    assert "work[0] (0\ufffd): own line" in log
    assert "OSError: a\\udc80b" in log
    assert "ItemsFailed: 3 of 3 items failed" in log


if in_dag_file():

    @dag
    def a_child_is_not_held_up_by_what_other_threads_held_at_its_fork():
        def child():
            print("the child printed")
            structlog.get_logger("task").info("the child logged")

        @task(task_concurrency=4)
        def work(x):
            done = threading.Event()

            def chatter():  # Its flushes hold the lock of the stream's buffer nearly all the time.
                while not done.is_set():
                    sys.stdout.flush()

            threading.Thread(target=chatter).start()
            print("parent", end="")
            process = multiprocessing.get_context("fork").Process(target=child)
            with structlog._output.WRITE_LOCKS[structlog.get_config()["logger_factory"].io]:
                process.start()
            done.set()
            process.join(30)
            process.kill()
            return process.exitcode

        shown(work.iterate(x=range(8)))

    a_child_is_not_held_up_by_what_other_threads_held_at_its_fork()


def test_a_child_is_not_held_up_by_what_other_threads_held_at_its_fork(run):
    assert run.xcom("shown")["values"] == [0] * 8
    log = run.log("work")
    assert [log.count(line) for line in ("the child printed", "the child logged", ": parent")] == [8, 8, 8]


if in_dag_file():

    @dag
    def sigterm_ends_an_items_child_however_young():
        @task(task_concurrency=3)
        def work(x):
            process = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
            process.start()
            process.terminate()
            process.join(30)
            process.kill()
            with multiprocessing.get_context("fork").Pool(2) as pool:
                return [process.exitcode, pool.map(abs, [-x])]

        shown(work.iterate(x=range(6)))

    sigterm_ends_an_items_child_however_young()


def test_sigterm_ends_an_items_child_however_young(run):
    assert run.xcom("shown")["values"] == [[-signal.SIGTERM, [x]] for x in range(6)]


if in_dag_file():

    @dag
    def a_child_that_is_not_forked_gets_its_items_variable_and_no_others():
        @task(task_concurrency=2)
        def work(method, name, value):
            if value:
                os.environ[name] = value
            time.sleep(0.05)  # So that both are running when the first starts a child.
            with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
                return pool.submit(os.getenv, name, "").result()

        for method in ("spawn", "forkserver"):
            for name in ("TENANT", "AIRFLOW_VAR_TENANT"):
                given = work.override(task_id=f"{method}_{name}").partial(method=method, name=name)
                shown.override(task_id=f"shown_{method}_{name}")(given.iterate(value=["a", "b", ""]))

    a_child_that_is_not_forked_gets_its_items_variable_and_no_others()


@pytest.mark.parametrize("name", ["TENANT", "AIRFLOW_VAR_TENANT"])
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_child_that_is_not_forked_gets_its_items_variable_and_no_others(run, method, name):
    assert run.xcom(f"shown_{method}_{name}")["values"] == ["a", "b", ""]


if in_dag_file():

    @dag
    def a_segfault_ends_the_task():
        @task(task_concurrency=1, execution_timeout=timedelta(seconds=100))
        def work(x):
            if x == 5:
                ctypes.string_at(0)

        work.iterate(x=range(20))

    a_segfault_ends_the_task()


def test_a_segfault_ends_the_task(run):
    assert run.states == {"work": "failed"}
    assert "Segmentation fault" in run.log("work")
    assert "lets that item fail alone:\n  work[5]" in run.log("work")


if in_dag_file():

    @dag
    def a_hard_death_names_the_items_that_were_running():
        others = threading.Barrier(3)

        @task(task_concurrency=3, item_policy=ItemPolicy(label="x={x}"))
        def work(x):
            if x >= 150:
                if others.wait() == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(600)

        work.iterate(x=range(400))

    a_hard_death_names_the_items_that_were_running()


def test_a_hard_death_names_the_items_that_were_running(run):
    (heading, *names), *others = (
        record["event"].split("\n  ") for record in run.log_records("work") if "process died" in record["event"]
    )
    assert 'run_in="process"' in heading
    assert (sorted(names), others) == ([f"work[{x}] (x={x})" for x in (150, 151, 152)], [])


if in_dag_file():

    @dag
    def an_item_in_a_mapped_group_is_named_with_its_instance():
        @task
        def work(x, divisor):
            return 1 / (x - divisor)

        @task_group
        def group(divisor):
            work.partial(divisor=divisor).iterate(x=[5, 6])

        group.expand(divisor=[0, 6])

    an_item_in_a_mapped_group_is_named_with_its_instance()


def test_an_item_in_a_mapped_group_is_named_with_its_instance(run):
    log = run.log("group.work[1]")
    assert "group.work[1][1] failed: ZeroDivisionError" in log
    assert "1 of 2 items failed:\n  group.work[1][1]: ZeroDivisionError" in log


if in_dag_file():

    @dag
    def a_callbacks_push_is_kept_for_the_retry_or_is_an_error_in_the_log():
        def push(context):
            ti = context["ti"]
            ti.xcom_push("note", ti.try_number)

        def work(x, ti):
            assert (x, ti.try_number) != (1, 1)

        @task(trigger_rule="all_done")
        def notes(ti):
            return [list(ti.xcom_pull(name, key="note")) for name in ("thread", "process", "spread")]

        options = {"retries": 1, "on_success_callback": push}
        in_process = ItemPolicy(run_in="process")
        [
            task(work, task_id="thread", **options).iterate(x=range(2)),
            task(work, task_id="process", item_policy=in_process, **options).iterate(x=range(2)),
            task(work, task_id="spread", on_retry_callback=push, **options).spread(across=1).iterate(x=range(2)),
        ] >> notes()

    a_callbacks_push_is_kept_for_the_retry_or_is_an_error_in_the_log()

    with DAG("triggered", tags=["steered"]):
        EmptyOperator(task_id="nothing")

    @dag(tags=["steered"])
    def triggering():
        TriggerDagRunOperator.partial(
            task_id="work",
            trigger_dag_id="triggered",
            logical_date=None,
            task_concurrency=3,
            item_policy=ItemPolicy(tolerated_failures=2),
        ).iterate(trigger_run_id=["new", "old", "twice", "twice"])

    triggering()


def test_a_run_whose_request_was_repeated_counts_as_triggered_and_one_that_was_there_does_not(dags):
    dags.trigger("triggered", dag_run_id="old")
    run = dags.trigger("triggering", held=True)
    with Proxy(dags.url) as proxy:
        lost = proxy.add(Fault("POST */dag-runs/triggered/new", drop="reply", times=1))
        run.execute("work", api_url=proxy.url).wait()
    assert lost.matched == 2
    failures = run.xcom("work", "taskiter.report")["failures"]
    assert sorted(each["message"] for each in failures) == [
        f"the run {run_id} of triggered exists already" for run_id in ("old", "twice")
    ]


if in_dag_file():

    @dag(tags=["steered"])
    def refused_once():
        policy = ItemPolicy(retries=1, retry_delay=0, retry_on=aiohttp.ClientResponseError)
        options = {"http_conn_id": "refusing", "method": "GET", "deferrable": True, "item_policy": policy}
        shown(HttpOperator.partial(task_id="work", **options).iterate(endpoint=["a"]).output)

    refused_once()


def test_retry_on_and_retry_after_see_the_error_that_a_providers_trigger_turned_into_text(dags):
    answers = [Response(429, headers={"Retry-After": "1"}), Response(200, b"served")]
    times = []
    with Proxy(dags.url) as service:
        service.add(Fault(answer=lambda _: times.append(time.monotonic()) or answers.pop(0)))
        dags.set_connection("refusing", "http", host=service.url)
        run = dags.trigger("refused_once").wait()
    assert run.xcom("shown") == {"values": ["served"], "failures": []}
    assert times[1] - times[0] >= 1


def test_a_callbacks_push_is_kept_for_the_retry_or_is_an_error_in_the_log(run):
    assert run.xcom("notes") == [[1, 2]] * 3
    (error,) = (each for each in run.log_records("spread__shares[0]") if each["event"].startswith("What a callback of"))
    assert (error["level"], "only when it succeeds" in error["event"]) == ("error", True)
