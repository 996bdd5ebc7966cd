import time

from airflow.sdk import DAG, Variable, task
from common import check, echo, numbers

from taskiter_runner import ItemPolicy, records

with DAG("nightly"):

    @task(task_id="numbers")
    def documents(dag_run=None):
        """Each night the first few have left, as many have come, and another one in a hundred has changed."""
        items, night = dag_run.conf["items"], int(Variable.get("night"))  # In the conf, it would be a param.
        first = night * (items // 1000)
        changed = {items // 20 + each * 90 + n for n in range(night) for each in range(items // 100)}
        return [[number, int(number in changed)] for number in range(first, first + items)]

    @task(task_concurrency=64, item_policy=ItemPolicy(key="doc-{doc[0]}", incremental=True))
    def work(doc):
        time.sleep(0.05)
        return doc

    @task(task_id="check")
    def compare(results, given, fresh, removed, ti=None):
        ti.xcom_push("changes", [len(fresh), len(removed)])
        return sum(result == doc for result, doc in zip(results, given, strict=True))

    results = work.iterate(doc=(given := documents()))
    compare(results, given, records(results, fresh=True), records(results, "removed"))

with DAG("unchanged"):
    check(task(echo, task_id="work", item_policy=ItemPolicy(key="item-{x}", incremental=True)).iterate(x=numbers()))
