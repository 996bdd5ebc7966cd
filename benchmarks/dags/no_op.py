from airflow.sdk import DAG, BaseOperator, task
from common import check, count_in_order, echo, numbers


class Templated(BaseOperator):
    template_fields = ("position",)

    def __init__(self, *, x, position, **options):
        super().__init__(**options)
        self.x = x
        self.position = position

    def execute(self, context):
        return self.x if self.position == str(self.x) else self.position


with DAG("no_op_sync"):
    check(task(echo, task_id="work").iterate(x=numbers()))

with DAG("no_op_async"):

    @task
    async def work(x):
        return x

    check(work.iterate(x=numbers()))

with DAG("all_failing"):

    @task
    def work(x):
        raise ValueError(f"item {x} is bad")

    work.iterate(x=numbers())

with DAG("classic"):
    # Release 0.1.0 runs this Dag too, and would need loky to work out a width.
    templated = Templated.partial(task_id="work", position="{{ ti.map_index }}", task_concurrency=2)
    check(templated.iterate(x=numbers()).output)

with DAG("large_partial"):

    @task
    def table():
        return [{"id": row, "name": f"customer {row}", "balance": row / 7} for row in range(1000)]

    @task
    def work(x, rows):
        return x

    check(work.partial(rows=table()).iterate(x=numbers()))

with DAG("chain"):

    @task
    def thousands(dag_run=None):
        return list(range(0, dag_run.conf["items"], 1000))

    @task
    def work(thousand, unit):
        return thousand + unit

    @task(task_id="check")
    def add_up(results):
        if sum(results) != sum(range(len(results))):
            raise ValueError("the sum is wrong")
        return count_in_order(results)

    add_up(task(echo, task_id="again").iterate(x=work.iterate(thousand=thousands(), unit=list(range(1000)))))
