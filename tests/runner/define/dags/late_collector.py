import time
from datetime import timedelta

from airflow.sdk import DAG, Variable, task

from taskiter_runner import options


def outlast_the_grace(context):
    time.sleep(options.kill_grace_seconds())
    Variable.set("late_collector", type(context["exception"]).__name__)


with DAG("a_collector_that_times_out_finishes_its_callbacks"):
    collector = task(lambda x: x, task_id="t").spread(across=1).iterate(x=[1]).operator
    # Behind the node's back, or the shares would have these too.
    vars(collector).update(execution_timeout=timedelta(milliseconds=1), on_failure_callback=[outlast_the_grace])
