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
