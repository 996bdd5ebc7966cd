"""``[taskiter] channel = all``: switches the channel on for a task that does not iterate."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from taskiter_runner import options
from taskiter_runner.sdk import features


def switch_on_for_all(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    started = wrapped(*args, **kwargs)  # With run_as_user it never returns: another program takes the socket over.
    try:
        wanted = options.channel() == "all"
    except ValueError as error:
        logging.getLogger("taskiter").warning("%s", error)
        return started
    operator_class = started[0].task.operator_class
    if wanted and all(map(features.works, (features.ITERATION, *features.needed_by(operator_class)))):
        from airflow.sdk.execution_time import task_runner

        import taskiter_comms

        taskiter_comms.switch_on(task_runner.SUPERVISOR_COMMS)
    return started
