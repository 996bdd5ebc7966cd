"""Their tasks run through a proxy, which has the server carry out some of their requests again later."""

import time

from airflow.sdk import dag, task

from taskiter_runner import ItemPolicy, records


@dag(tags=["steered"])
def late_writes():
    @task(task_concurrency=1, item_policy=ItemPolicy(tolerated_failures=2))
    def work(x, ti, dag_run):
        time.sleep(1.5 if x == 6 and ti.try_number == 1 else 0)
        assert x not in dag_run.conf.get("failing", (8, 9)) or (ti.try_number > 1 and "failing" in dag_run.conf)
        ti.xcom_push("pushed", ti.try_number)
        return ti.try_number

    @task
    def read(values, found, ti):
        pulled = [list(ti.xcom_pull("work", key=key)) for key in ("return_value", "pushed")]
        assert pulled == [list(values)] * 2
        return {"values": list(values), "states": [each.state for each in found]}

    output = work.iterate(x=list(range(20)))
    read(output, records(output))


late_writes()
