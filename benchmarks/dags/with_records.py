import time

from airflow.sdk import DAG, get_current_context, task
from common import check, count_in_order, echo, numbers

from taskiter_runner import ItemPolicy, records

FAILURES = 10
PRIME = 618_041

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

    def scattered(x):
        """The list is in another order in the retry. The item that fails is there only at first."""
        context = get_current_context()
        items, is_first = context["dag_run"].conf["items"], context["ti"].try_number == 1
        if x == items:
            return -1 if is_first else x
        return x if is_first else x * PRIME % items

    @task(task_id="numbers")
    def with_one_more(dag_run=None):
        return list(range(dag_run.conf["items"] + 1))

    @task(item_policy=ItemPolicy(key="item-{x}"), retries=1, retry_delay=0)
    def work(x):
        if x < 0:
            raise ValueError("this item fails")
        return x

    @task(task_id="check")
    def compare(results, dag_run=None):
        items = dag_run.conf["items"]
        return sum(result == x * PRIME % items for x, result in zip(range(items), results, strict=False))

    compare(work.iterate(x=with_one_more().map(scattered)))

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
