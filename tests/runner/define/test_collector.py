from taskiter_conformance.stack import in_dag_file

if in_dag_file("late_collector.py"):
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


def test_a_collector_that_times_out_finishes_its_callbacks(run):
    assert run.states == {"t__shares[0]": "success", "t": "failed"}
    assert run.stack.api("GET", "/variables/late_collector")["value"] == "AirflowTaskTimeout"


if in_dag_file("early_requests.py"):
    from airflow.sdk import DAG, get_current_context, task

    import taskiter_comms
    from taskiter_runner.task.spread import across

    resolved = across.resolved

    def resolved_on_the_channel(*args):
        if get_current_context()["ti"].task_id in ("work", "work__shares"):
            taskiter_comms.child_address()  # It raises on the stock socket, where a timeout would shift the replies.
        return resolved(*args)

    across.resolved = resolved_on_the_channel

    with DAG("shares_and_their_collector_make_their_first_request_on_the_channel"):
        task(lambda x: x, task_id="work").spread(across=task(lambda: 2, task_id="two")()).iterate(x=[1, 2])


def test_shares_and_their_collector_make_their_first_request_on_the_channel(run):
    assert [run.states[task] for task in ("work__shares[0]", "work__shares[1]", "work")] == ["success"] * 3
