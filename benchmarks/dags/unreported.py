"""The no-op Dag with the reporter put out of action, which no option can do. Only this Dag's tasks load this file."""

from airflow.sdk import DAG, task
from common import check, echo, numbers

from taskiter_runner.report.reporter import Reporter

for method in ("__init__", "expect", "record", "record_kept", "tick_until_closed", "close"):
    assert hasattr(Reporter, method)
    setattr(Reporter, method, lambda *_, **__: None)

with DAG("unreported"):
    check(task(echo, task_id="work").iterate(x=numbers()))
