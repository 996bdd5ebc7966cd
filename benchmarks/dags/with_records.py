import random
import time

from airflow.sdk import DAG, task
from common import check, count_in_order, echo, numbers

from taskiter_runner import ItemPolicy, records

FAILURES = 10

with DAG("no_op_keyed"):
    check(task(echo, task_id="work", item_policy=ItemPolicy(key="item-{x}")).iterate(x=numbers()))

with DAG("few_failures"):

    @task(item_policy=ItemPolicy(tolerated_failures=FAILURES))
    def work(x, items):
        if x % (items // FAILURES) == 1:
            raise ValueError(f"item {x} is bad")
        return x

    @task
    def failures(failed):
        return [each.input["x"] for each in failed if each.error == f"ValueError: item {each.index} is bad"]

    @task
    def one_record(every):
        return every[len(every) * 3 // 4].value

    @task
    def length(dag_run=None):
        return dag_run.conf["items"]

    results = work.partial(items=length()).iterate(x=numbers())
    failures(records(results, "failed"))
    one_record(records(results))

with DAG("reshuffled"):

    @task(task_id="numbers")
    def shuffled(ti=None, dag_run=None):
        """In another order each time. The item that fails is there only at first."""
        items = [*range(dag_run.conf["items"]), *[-1] * (ti.try_number == 1)]
        random.Random(ti.try_number).shuffle(items)
        return items

    @task(item_policy=ItemPolicy(key="item-{x}"))
    def work(x):
        if x < 0:
            raise ValueError("this item fails")
        return x

    @task(task_id="check")
    def compare(results, items):
        return sum(result == item for result, item in zip(results, items, strict=True))

    compare(work.iterate(x=(items := shuffled())), items)

with DAG("rerun"):

    @task(task_concurrency=32)
    def work(x):
        time.sleep(0.01)
        return x

    @task(task_id="check")
    def check_and_list(results, ti=None):
        ti.xcom_push("again", [each.index for each in results.records() if each.try_number > 1])
        return count_in_order(results)

    check_and_list(work.iterate(x=numbers()))
