import os
import time

from airflow.sdk import Connection, Variable, dag, task


@dag
def a_run_shows_its_states_tries_xcoms_and_logs():
    @task(retries=1)
    def flaky(ti):
        if ti.try_number == 1:
            raise ValueError("the first try fails")
        print("the second try works")
        return [1, 2]

    @task
    def double(x):
        return x * 2

    double.expand(x=flaky())


@dag(tags=["steered"])
def lookups():
    @task
    def read():
        return [Variable.get("colour"), Variable.get("colour"), Connection.get("shop").extra_dejson]

    read()


@dag(tags=["steered"])
def slow_at_first():
    @task
    def nap(ti):
        time.sleep(120 if ti.try_number == 1 else 0)

    nap()


@dag(tags=["steered"])
def parentage():
    @task(retries=1)
    def parent(ti):
        if ti.try_number == 1:
            raise ValueError("the first try fails")
        return os.getppid()

    parent()


@dag(tags=["steered"])
def busy_writer():
    @task
    def write(ti):
        while not Variable.get("enough", default=None):
            ti.xcom_push("latest", time.time())

    write()


a_run_shows_its_states_tries_xcoms_and_logs()
busy_writer()
lookups()
slow_at_first()
parentage()
