"""Having the supervisor end the task if an item holds the GIL past a timeout, which no thread here could notice."""

from __future__ import annotations

import signal

from taskiter_comms import adapter
from taskiter_comms.pulse import Limits, Pulse
from taskiter_runner.core.policy import seconds
from taskiter_runner.sdk import execution
from taskiter_runner.task.job import Job

_KILLED = (
    "The supervisor kills the task, as one call held the GIL past {}, and nothing else can interrupt such a call. "
    "A regular expression that backtracks does that, and so does some native code. "
    'With ItemPolicy(run_in="process"), a timeout ends only the process of that item'
)


def have_watched(job: Job) -> Pulse | None:
    """None if there is no timeout to watch over, or no supervisor to do it."""
    limit = job.node.execution_timeout
    timeouts = [step.policy.timeout for step in job.steps or [job] if step.policy.run_in != "process"]
    longest_hold = deadline = None
    if timeouts and None not in timeouts:  # Nothing tells which step holds it.
        timeout = max(map(seconds, filter(None, timeouts)))
        longest_hold = timeout, _KILLED.format(f"ItemPolicy.timeout ({timeout:g} s)")
    if limit:
        left, _ = signal.getitimer(signal.ITIMER_REAL)
        deadline = left, _KILLED.format(f"the task's execution_timeout ({limit.total_seconds():g} s)")
    return adapter.pulse(execution.channel(), Limits(longest_hold, deadline)) if longest_hold or deadline else None
