"""Items that fork, crash, fail oddly and look things up."""

import ctypes
import gc
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import weakref
from datetime import timedelta

import aiohttp
import structlog
from airflow.providers.http.operators.http import HttpOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import DAG, BaseHook, BaseOperator, Connection, Variable, dag, task, task_group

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


@dag
def a_key_that_airflow_would_refuse_fails_its_own_item():
    @task(item_policy=ItemPolicy(tolerated_failures=5))
    def work(x) -> dict:
        return {["k" * 512, "k" * 513, "a\nb", "\udc80", "?a", "..", "a b/é"][x]: x}

    shown(work.iterate(x=range(7)))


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


@dag
def a_segfault_ends_the_task():
    @task(task_concurrency=1, execution_timeout=timedelta(seconds=100))
    def work(x):
        if x == 5:
            ctypes.string_at(0)

    work.iterate(x=range(20))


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


@dag
def a_failed_item_holds_on_to_nothing():
    class Payload:
        pass

    def parse(x, holder):
        alive.add(payload := Payload())
        holder.payload = payload
        try:
            (lambda: payload.missing + 1 if x % 2 else {}[payload and x])()
        except KeyError as error:
            raise ExceptionGroup("bad", [error]) from error

    class Parse(BaseOperator):
        def __init__(self, *, x, **options):
            super().__init__(**options)
            self.x = x

        def execute(self, context):
            return work(self.x, self)

    def work(x, holder=None):
        gc.disable()  # What waits for the collector can be gigabytes by then.
        most.append(len(alive))
        return max(most) if x == 999 else parse(x, holder or Payload())

    alive, most = weakref.WeakSet(), []
    options = {"task_concurrency": 1, "item_policy": ItemPolicy(tolerated_failures="100%")}
    called_back = {**options, "on_failure_callback": print}
    shown.override(task_id="function")(task(work, **options).iterate(x=range(1000)))
    shown.override(task_id="operator")(Parse.partial(task_id="parse", **options).iterate(x=range(1000)).output)
    shown.override(task_id="callbacks")(Parse.partial(task_id="noted", **called_back).iterate(x=range(1000)).output)


@dag
def an_item_in_a_mapped_group_is_named_with_its_instance():
    @task
    def work(x, divisor):
        return 1 / (x - divisor)

    @task_group
    def group(divisor):
        work.partial(divisor=divisor).iterate(x=[5, 6])

    group.expand(divisor=[0, 6])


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


@dag(tags=["steered"])
def refused_once():
    policy = ItemPolicy(retries=1, retry_delay=0, retry_on=aiohttp.ClientResponseError)
    options = {"http_conn_id": "refusing", "method": "GET", "deferrable": True, "item_policy": policy}
    shown(HttpOperator.partial(task_id="work", **options).iterate(endpoint=["a"]).output)


refused_once()
a_callbacks_push_is_kept_for_the_retry_or_is_an_error_in_the_log()
a_hard_death_names_the_items_that_were_running()
a_failed_item_holds_on_to_nothing()
an_item_in_a_mapped_group_is_named_with_its_instance()
an_item_gets_the_connection_that_it_set_for_itself()
a_key_that_airflow_would_refuse_fails_its_own_item()
a_lone_surrogate_in_an_error_loses_no_failure()
a_child_is_not_held_up_by_what_other_threads_held_at_its_fork()
sigterm_ends_an_items_child_however_young()
a_segfault_ends_the_task()
triggering()
