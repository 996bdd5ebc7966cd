"""Iterated task groups for a real Airflow. When this file is run, it calls dag.test()."""

import os
import signal
import threading
from datetime import timedelta
from pathlib import Path

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
from airflow.sdk import DAG, Asset, BaseOperator, get_current_context, task, task_group
from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import ItemPolicy, records, source

HOME = Path(os.environ["AIRFLOW_HOME"])


def note(x):
    """Leave a line for the test, which names the step and the item."""
    context = get_current_context()
    with (HOME / f"steps-{context['run_id']}").open("a") as file:
        file.write(f"{context['ti'].task_id} {x}\n")


def is_first_call(x):
    note(x)
    context = get_current_context()
    return (HOME / f"steps-{context['run_id']}").read_text().splitlines().count(f"{context['ti'].task_id} {x}") == 1


class Contents:
    """It can't be stored as an XCom."""

    def __init__(self, x):
        self.x, self.text = x, f"only-in-memory-{x}"


@task(retries=0)
def plain(x):
    note(x)
    return x


@task(retries=0, do_xcom_push=False)
def load(x):
    note(x)
    return Contents(x)


@task(trigger_rule="all_done", multiple_outputs=False)
def show(sequences):
    return {name: list(values or ()) for name, values in sequences.items()}


@task(trigger_rule="all_done", multiple_outputs=False)
def describe(all_records):
    def described(record):
        steps = {name: [each.state, each.try_number] for name, each in record.steps.items()}
        return {**{name: getattr(record, name) for name in ("key", "state", "value", "step", "error")}, "steps": steps}

    return {name: [described(record) for record in each] for name, each in all_records.items()}


with DAG("retried", default_args={"retries": 1}):

    @task(retries=0)
    def measure(contents):
        note(contents.x)
        return f"{len(contents.text)} characters"

    @task(retries=0)
    def store(contents, size):
        if is_first_call(contents.x) and contents.x == 1:
            raise ConnectionError("the store is away")
        return [contents.x, size]

    @task_group
    def failing(x):
        x = plain.override(task_id="fetch")(x)
        return store(load(x), measure(load.override(task_id="peek")(x)))

    @task(retries=0)
    def last(x):
        if is_first_call(x) and x == 1:
            os.kill(os.getpid(), signal.SIGTERM)
            threading.Event().wait()
        return 10 * x

    @task_group(task_concurrency=1)
    def stopped(x):
        return last(plain.override(task_id="second")(plain.override(task_id="first")(x)))

    describe({"failing": records(failing.iterate(x=[0, 1, 2])), "stopped": records(stopped.iterate(x=[0, 1, 2]))})


class Defers(BaseOperator):
    template_fields = ("x",)

    def __init__(self, x, **kwargs):
        super().__init__(**kwargs)
        self.x = x

    def execute(self, context):
        self.defer(trigger=TimeDeltaTrigger(timedelta(0)), method_name="resume", kwargs={"x": self.x})

    def resume(self, context, event, x):
        return f"resumed {x}"


with DAG("mixed"):

    @source
    def listed():
        yield from range(3)

    @task(do_xcom_push=False, task_concurrency=1, item_policy=ItemPolicy(run_in="process"))
    def parse(contents):
        if contents.x == 1:
            os._exit(3)
        return {"x": contents.x, "text": contents.text.upper(), "parser": os.getpid()}

    @task(outlets=[Asset("checked")])
    def check(parsed):
        assert parsed["text"].startswith("ONLY") and parsed["parser"] != os.getpid()
        return parsed["x"]

    @task(outlets=[Asset("never")])
    def never(x):
        raise AirflowSkipException

    @task_group(item_policy=ItemPolicy(key="k{x}", tolerated_failures=1))
    def work(x):
        never(checked := check(parse(load(x))))
        return Defers(task_id="wait", x=checked).output

    @task
    def hand_on(failed):
        return list(failed)

    result = work.iterate(x=listed())
    describe({"work": records(result)})
    describe.override(task_id="receive")({"failed": hand_on(records(result, "failed"))})
    failing.iterate(x=[0, 1])  # With no retry, it leaves its checkpoint.


with DAG("outside"):
    leaked = {}

    @task
    def add(a, b):
        return a + b

    @task
    def odd(x):
        if x % 2 == 0:
            raise AirflowSkipException
        return x

    @task
    def pull(ti):
        return [list(ti.xcom_pull(f"pair.{name}")) for name in ("shifted", "doubled", "negated")]

    offset = plain.override(task_id="offset")(100)

    @task_group
    def pair(x):
        leaked.update(
            odd=odd(x), none=odd.override(task_id="none")(0), negated=task(lambda x: -x, task_id="negated")(x)
        )
        return (shifted := add.override(task_id="shifted")(x, offset)), add.override(task_id="doubled")(
            shifted, shifted
        )

    shifted, doubled = pair.iterate(x=[1, 2, 3])
    again = add.override(task_id="again").partial(b=1).iterate(a=shifted)
    show({"shifted": shifted, "doubled": doubled, "again": again, **leaked})
    again >> pull()
    for name, output in {"shifted": shifted, "odd": leaked["odd"], "none": leaked["none"]}.items():
        output >> EmptyOperator(task_id=f"after_{name}")


@task_group
def two_steps(x):
    leaked["first"] = first = add.override(task_id="first")(x, 1)
    return add.override(task_id="second")(first, first)


with DAG("spread"):
    result = two_steps.spread(across=2).iterate(x=range(4))
    show({"result": result, "first": leaked["first"]})
    describe({"two_steps": records(result)})


with DAG("nested"):

    @task_group
    def outer(numbers):
        result = two_steps.iterate(x=numbers)
        show({"result": result, "first": leaked["first"]})

    outer.expand(numbers=[[1, 2], [10]])


with DAG("rerun", tags=["steered"]):

    @task
    def send(x):
        print(f"sending {x}")
        if is_first_call(x) and x == 1:
            raise ConnectionError("nobody answers")
        return x

    @task(item_policy=ItemPolicy(rate_limit="10/s"))
    def render(x):
        note(x)
        print(f"rendering {x}")
        return x

    @task_group(group_id="work", item_policy=ItemPolicy(tolerated_failures=1))
    def letters(x):
        return send(render(plain.override(task_id="fetch")(x)))

    letters.iterate(x=[0, 1, 2])


with DAG("tested", tags=["steered"], default_args={"retries": 1, "retry_delay": 0}) as tested:
    show({"result": failing.iterate(x=[0, 1])})

if __name__ == "__main__":
    tested.test()
